# /// script
# requires-python = ">=3.14"
# dependencies = ["numpy>=2.6", "tyro>=1.0.17", "tensorboard>=2.22", "matplotlib>=3.11"]
# ///
"""Compares training runs from their TensorBoard logs: ours, CleanRL's and Stable-Baselines3's.

One panel for each environment, and one curve for each algorithm and set of settings: the mean over seeds, with
a 95% bootstrap interval.

    python plot_compare.py runs --thresholds -300 1000 5000 --csv curves.csv
"""

import csv
import functools
import json
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
from tensorboard.util.tensor_util import make_ndarray


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)  # searched for runs, at any depth
    output: Path = Path("comparison.png")  # the figure: .png, .svg or .pdf
    csv: Path | None = None  # also write the curves here
    tag: str = "charts/episodic_return"  # the scalar to compare
    x: Literal["steps", "time"] = "steps"  # time is training time, without the pauses before resumes
    every: float = 10_000  # steps between the points of a curve
    window: int | None = None  # logged values in each point's mean; None is 10 episodes, or 1 of anything else
    thresholds: tuple[float, ...] = ()  # say when each curve first reached these values
    env_id: str = "unknown environment"  # for logs that do not name theirs, as Stable-Baselines3's do not


class PlotError(Exception):
    """A fault that one message explains."""


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


# ---- Reading ----

SB3_TAGS = {
    "charts/episodic_return": "rollout/ep_rew_mean",
    "charts/episodic_length": "rollout/ep_len_mean",
    "charts/SPS": "time/fps",
    "eval/episodic_return": "eval/mean_reward",
    "losses/alpha": "train/ent_coef",
}
# Settings that change neither what a run learns nor how fast.
INCIDENTAL = re.compile(
    r"env_id|seed|log_dir|track|resume|evaluate|capture_video|checkpoint_seconds|eval_frequency|eval_episodes"
    r"|wandb_.*|save_model|upload_model|hf_entity"
)


class Log(NamedTuple):
    points: np.ndarray  # [P, 3]: step, training seconds and value, of the chosen tag
    clock: np.ndarray  # [K, 2]: step and training seconds, of every scalar; its last row is the run's end
    tags: set[str]
    hyperparameters: dict[str, str]  # CleanRL logs its settings as a table


@dataclass
class Run:
    folder: Path
    env: str
    algorithm: str
    seed: str
    settings: dict[str, Any]
    target_entropy: float | None
    log: Log


def events(file: Path) -> Iterator[Any]:
    """TensorBoard's own loaders end silently at a bad checksum, so this uses the reader beneath them."""
    reader = pywrap_tensorflow.PyRecordReader_New(str(file))
    try:
        while True:
            reader.GetNext()
            yield Event.FromString(reader.record())
    except errors.OutOfRangeError:
        return
    except errors.DataLossError as error:
        if "has truncated record" not in error.message:  # a torn last record is one still being written
            raise ValueError(f"{file.name} is damaged") from error


def read_log(folder: Path, tag: str) -> Log:
    """Joins a folder's event files into one history. A resume replaces all from its first step on."""
    points: list[tuple[int, float, float]] = []
    clock: list[tuple[int, float]] = []
    tags, hyperparameters = set(), {}
    starts = {file: first.wall_time for file in folder.glob("[!.]*tfevents*") if (first := next(events(file), None))}
    for file in sorted(starts, key=starts.__getitem__):
        origin = None
        for event in events(file):
            values = event.summary.value
            purge = not values and event.session_log.status == SessionLog.START
            scalars = [
                v for v in values if v.HasField("simple_value") or v.metadata.plugin_data.plugin_name == "scalars"
            ]
            if purge or (scalars and origin is None):
                for rows in (points, clock):
                    while rows and rows[-1][0] >= event.step:
                        rows.pop()
                origin = starts[file] - (clock[-1][1] if clock else 0)
            for value in scalars:
                tags.add(value.tag)
                seconds = event.wall_time - origin
                if not clock or event.step > clock[-1][0]:
                    clock.append((event.step, seconds))
                if value.tag in (tag, SB3_TAGS.get(tag)):
                    number = value.simple_value if value.HasField("simple_value") else make_ndarray(value.tensor).item()
                    points.append((event.step, seconds, number))
            if values and values[0].tag == "hyperparameters/text_summary":
                hyperparameters = dict(re.findall(r"^\|(\w+)\|(.*)\|$", values[0].tensor.string_val[0].decode(), re.M))
    points.sort(key=lambda point: point[0])
    return Log(np.array(points).reshape(-1, 3), np.array(clock).reshape(-1, 2), tags, hyperparameters)


def read_run(folder: Path, args: Args) -> Run:
    log = read_log(folder, args.tag)
    if not log.tags:
        raise ValueError("it holds no scalars")
    target, config_file = None, folder / "config.json"
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    if "algorithm" in config and "args" in config:
        algorithm, settings = config["algorithm"], config["args"]
        if settings.get("autotune"):
            target = -config["action_size"] if settings["target_entropy"] is None else settings["target_entropy"]
    elif "exp_name" in log.hyperparameters:
        if args.tag == "eval/episodic_return":
            raise ValueError("CleanRL logs that tag by episode, not by step")
        algorithm, settings = f"CleanRL {log.hyperparameters['exp_name']}", log.hyperparameters
    elif name := re.fullmatch(r"(.+?)__(.+)__(\d+)(__\d+|_\d+)?", folder.name):
        algorithm, settings = name[2], {"env_id": name[1], "seed": name[3]}
    else:  # nothing says which of these share their settings, so each stands alone
        env = re.findall(r"[A-Za-z][A-Za-z0-9]*-v\d+", str(folder))
        algorithm = f"SB3 {folder.name}" if "time/fps" in log.tags else folder.name
        settings = {"env_id": env[-1] if env else args.env_id, "folder": str(folder)}
    env_id, seed = settings.get("env_id", args.env_id).split(":")[-1], str(settings.get("seed"))
    settings = {key: value for key, value in settings.items() if not INCIDENTAL.fullmatch(key)}
    return Run(folder, env_id, algorithm, seed, settings, target, log)


def read_runs(args: Args) -> list[Run]:
    if missing := [str(folder) for folder in args.folders if not folder.is_dir()]:
        raise PlotError(f"no such folder: {', '.join(missing)}")
    folders = {
        Path(folder).resolve(): Path(folder)
        for root in args.folders
        for folder, _, names in os.walk(root, followlinks=True)
        if any("tfevents" in name for name in names)
    }
    if not folders:
        found = [str(path) for root in args.folders for path in sorted(root.iterdir())]
        raise PlotError(
            f"no TensorBoard logs in {', '.join(map(str, args.folders))}. Found: {', '.join(found[:20]) or 'nothing'}"
        )
    runs = []
    with ProcessPoolExecutor(min(len(folders), os.cpu_count() or 1, 16)) as pool:
        for folder, job in [(folder, pool.submit(read_run, folder, args)) for folder in sorted(folders.values())]:
            try:
                runs.append(job.result())
            except (ValueError, KeyError, OSError) as error:
                warn(f"left out {folder}: {error}")
    if not any(len(run.log.points) for run in runs):
        tags = sorted({tag for run in runs for tag in run.log.tags})
        raise PlotError(f"no run has the tag {args.tag}. Found: {', '.join(tags) or 'no tags'}")
    for run in runs:
        if not len(run.log.points):
            warn(f"left out {run.folder}: it has no {args.tag}")
    return [run for run in runs if len(run.log.points)]


# ---- Statistics ----


class Curve(NamedTuple):
    runs: list[Run]  # one for each seed
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    seeds: np.ndarray  # how many have a value at each x


def group_runs(runs: list[Run]) -> dict[str, dict[str, list[Run]]]:
    """Environment to label to runs that differ only by seed. A label names what sets its runs apart."""
    groups: dict[str, dict[str, dict[str, Run]]] = defaultdict(lambda: defaultdict(dict))
    spellings: dict[tuple[str, str], dict[str, set[str]]] = {}
    for env, algorithm in {(run.env, run.algorithm) for run in runs}:
        family = [run.settings for run in runs if (run.env, run.algorithm) == (env, algorithm)]
        spellings[env, algorithm] = {key: {str(one.get(key)) for one in family} for key in set().union(*family)}
    for run in sorted(runs, key=lambda run: (run.log.clock[-1, 0], run.folder.name), reverse=True):
        differing = sorted(key for key, values in spellings[run.env, run.algorithm].items() if len(values) > 1)
        label = ", ".join([run.algorithm, *(f"{key}={run.settings.get(key)}" for key in differing)])
        if (kept := groups[run.env][label].setdefault(run.seed, run)) is not run:
            warn(f"left out {run.folder}: it repeats the seed and settings of {kept.folder}")
    return {
        env: {label: [seeds[seed] for seed in sorted(seeds)] for label, seeds in sorted(labels.items())}
        for env, labels in sorted(groups.items())
    }


def trailing_means(x: np.ndarray, values: np.ndarray, grid: np.ndarray, window: int) -> np.ndarray:
    """At each point of the grid, the mean of the last `window` values so far. NaN before the first."""
    counts = np.searchsorted(x, grid, side="right")
    return np.array([values[max(count - window, 0) : count].mean() if count else np.nan for count in counts])


@functools.cache
def resamples(count: int) -> np.ndarray:
    """[2000, count]: each row weighs the seeds by how often a draw with replacement picked them."""
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), size=2000) / count


def mean_and_interval(values: np.ndarray) -> tuple[float, float, float]:
    low, high = np.percentile(resamples(len(values)) @ values, [2.5, 97.5])
    return values.mean(), low, high


def make_curve(runs: list[Run], axis: str, args: Args) -> Curve:
    column = ["steps", "time"].index(axis)
    end = max(run.log.clock[-1, column] for run in runs)
    every = end / 200 if axis == "time" else args.every
    brief = [run.log.clock[-1, column] for run in runs if run.log.clock[-1, column] < every]
    grid = np.union1d(np.arange(every, end, every), [end, *brief])
    table = np.empty((len(runs), len(grid)))
    for row, (points, clock, tags, _) in zip(table, (run.log for run in runs)):
        window = args.window or (10 if args.tag.startswith("charts/episodic_") else 1)
        if args.tag not in tags and args.tag.startswith("charts/episodic_"):
            window = 1  # Stable-Baselines3 logs a mean of 100 episodes already
        row[:] = trailing_means(points[:, column], points[:, 2], grid, window)
        row[grid > clock[-1, column]] = np.nan
    seeds = np.isfinite(table).sum(axis=0)
    stats = [mean_and_interval(values[np.isfinite(values)]) for values in table.T[seeds > 0]]
    if not stats:
        raise PlotError(f"{runs[0].folder} has no finite value of {args.tag}")
    mean, low, high = np.array(stats).T
    return Curve(runs, grid[seeds > 0], mean, low, high, seeds[seeds > 0])


def first_reached(curve: Curve, threshold: float) -> tuple[float, float, int] | None:
    """The first step with a mean at the threshold or above, the mean time to get there, and how many seeds did."""
    if not (curve.mean >= threshold).any():
        return None
    step = curve.x[np.argmax(curve.mean >= threshold)]
    clocks = [run.log.clock for run in curve.runs if run.log.clock[-1, 0] >= step]
    return step, float(np.mean([np.interp(step, *clock.T) for clock in clocks])), len(clocks)


# ---- Output ----

Panels = dict[str, dict[str, Curve]]
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's


@matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def draw(panels: Panels, args: Args) -> Figure:
    columns = math.ceil(len(panels) ** 0.5)
    rows = math.ceil(len(panels) / columns)
    legend_height = 0.22 * max(map(len, panels.values()))
    figure = Figure(figsize=(6.4 * columns, (3.8 + legend_height) * rows), layout="constrained")
    labels = sorted({label for curves in panels.values() for label in curves})
    for place, (env, curves) in enumerate(panels.items(), 1):
        axes, legend = figure.add_subplot(rows, columns, place), {}
        for label, curve in curves.items():
            lap, index = divmod(labels.index(label), len(COLORS))
            style, marker = ["-", "--", ":", "-."][lap % 4], "o" if len(curve.x) == 1 else ""
            (line,) = axes.plot(curve.x, curve.mean, color=COLORS[index], linestyle=style, marker=marker)
            axes.fill_between(curve.x, curve.low, curve.high, color=COLORS[index], alpha=0.2, linewidth=0)
            most, last = int(curve.seeds.max()), int(curve.seeds[-1])
            legend[f"{label} ({most} seed{'s' * (most != 1)}{f', {last} by the end' * (last != most)})"] = line
        for target in {curve.runs[0].target_entropy for curve in curves.values()}:
            if target is not None and args.tag == "losses/entropy":
                legend[f"target {target:g}"] = axes.axhline(target, color="gray", linestyle="--")
        axes.set(title=env, xlabel="Environment steps" if args.x == "steps" else "Training time (s)")
        axes.set(ylabel="Episode return" if args.tag == Args.tag else args.tag, xlim=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(legend.values(), legend, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.16))
    return figure


def write_csv(panels: Panels, path: Path, axis: str) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["env", "algorithm", "step" if axis == "steps" else "seconds", "mean", "low", "high", "seeds"])
        for env, curves in panels.items():
            for label, curve in curves.items():
                names = [re.sub(r"^(?=[-=+@\t\r])", "'", name) for name in (env, label)]  # never a formula
                for x, *stats, seeds in zip(*curve[1:]):
                    writer.writerow([*names, f"{x:.12g}", *(f"{value:.7g}" for value in stats), seeds])


def print_table(panels: Panels, axis: str) -> None:
    rows = [["environment", "algorithm", "seeds", "step" if axis == "steps" else "seconds", "mean", "95% interval"]]
    for env, curves in panels.items():
        for label, curve in curves.items():
            last_with_all = int(np.flatnonzero(curve.seeds == curve.seeds.max())[-1])
            for i in sorted({last_with_all, len(curve.x) - 1}):
                interval = f"{curve.low[i]:.5g} to {curve.high[i]:.5g}" if curve.seeds[i] > 1 else "-"
                rows.append([env, label, str(curve.seeds[i]), f"{curve.x[i]:,.0f}", f"{curve.mean[i]:.5g}", interval])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def print_race(env: str, curves: dict[str, Curve], threshold: float) -> None:
    print(f"\n{env}, first at {threshold:g} or above:")
    results = {label: first_reached(curve, threshold) for label, curve in curves.items()}
    for label, result in results.items():
        text = f"{result[0]:,.0f} steps, {result[1]:,.1f} s" if result else "not reached"
        if result and result[2] < len(curves[label].runs):
            text += f" (only {result[2]} of {len(curves[label].runs)} seeds ran that far)"
        print(f"  {label}: {text}")
    if reached := {label: result for label, result in results.items() if result}:
        for i, measure in enumerate(["steps", "time"]):
            best = min(result[i] for result in reached.values())
            print(
                f"  first by {measure}: " + " tied with ".join(label for label in reached if reached[label][i] == best)
            )


def compare(args: Args) -> None:
    if args.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise PlotError(f"--output must end in .png, .svg or .pdf, not {args.output}")
    if not (1 <= args.every < math.inf and args.every % 1 == 0) or (args.window is not None and args.window < 1):
        raise PlotError("--every and --window must be whole numbers, 1 or more")
    if not all(map(math.isfinite, args.thresholds)):
        raise PlotError("--thresholds must be finite")
    groups = group_runs(read_runs(args))
    panels = {
        axis: {
            env: {label: make_curve(runs, axis, args) for label, runs in labels.items()}
            for env, labels in groups.items()
        }
        for axis in {"steps", args.x}
    }
    print_table(panels[args.x], args.x)
    for env, curves in panels["steps"].items():
        for threshold in args.thresholds:
            print_race(env, curves, threshold)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals refuse the default Type 3 fonts
        draw(panels[args.x], args).savefig(args.output, dpi=150, bbox_inches="tight")
    print(f"\nFigure: {args.output}")
    if args.csv:
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        write_csv(panels[args.x], args.csv, args.x)


def main() -> None:
    words = [re.sub(r"^−(?=[\d.])", "-", word) for word in sys.argv[1:]]  # a minus sign pasted from a page
    try:
        compare(tyro.cli(Args, args=words, description=__doc__))
    except (PlotError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
