"""Writes the tables of docs/results.md from the CSV files in benchmarks/results.

    python benchmarks/report.py [FOLDER ...]

Finished runs in the folders are first added to returns.csv. Run it on the machine that trained them.
"""

import csv
import importlib
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from speed import processor

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT), str(ROOT / "variants")]
import plot_compare  # noqa: E402

RESULTS, PAGE = ROOT / "benchmarks/results", ROOT / "docs/results.md"
KEY = ("script", "flags", "env", "steps")


def read(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((RESULTS / f"{name}.csv").read_text("utf-8-sig").splitlines()))


def add_runs(folders: list[Path]) -> None:
    rows = read("returns") if (RESULTS / "returns.csv").exists() else []
    for run in plot_compare.read_runs(plot_compare.Args(tuple(folders), tag="eval/episodic_return")):
        step, seconds, final_return = run.log.points[-1]
        total = run.settings.pop("total_timesteps")
        if total - step >= run.settings.get("num_envs", 1):
            continue
        defaults = asdict(importlib.import_module(run.algorithm).Args())
        changed = [f"{name}={value}" for name, value in run.settings.items() if value != defaults[name]]
        versions = json.loads((run.folder / "config.json").read_bytes())["versions"]
        row = dict(zip(KEY, (run.algorithm, " ".join(changed), run.env, str(total))))
        row |= {"seed": run.seed, "return": f"{final_return:.1f}", "seconds": f"{seconds:.0f}"}
        rows.append(row | {"machine": "; ".join([processor(), *map(" ".join, versions.items())])})
    latest = {(row["script"], row["flags"], row["env"], int(row["steps"]), int(row["seed"])): row for row in rows}
    with (RESULTS / "returns.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(latest[key] for key in sorted(latest))


def table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def return_tables() -> dict[str, str]:
    groups, main, other = defaultdict(list), [], []
    for row in read("returns"):
        groups[tuple(row[name] for name in KEY)].append(row)
    published = {(row["script"], row["env"]): f"{int(row['return']):,} ({row['source']})" for row in read("published")}
    for (script, flags, env, steps), rows in groups.items():
        returns = np.array([float(row["return"]) for row in rows])
        mean, low, high = plot_compare.mean_and_interval(returns)
        cells = [f"**{mean:,.0f}**", f"{low:,.0f} to {high:,.0f}" if len(rows) > 1 else "-"]
        seconds = np.mean([int(row["seconds"]) for row in rows if row["seconds"]])
        cells += ["; ".join(f"{value:,.0f}" for value in returns), f"{seconds:,.0f}"]
        if (script, env) in published and (flags, steps) == ("", "1000000"):
            main.append([env, script, *cells, published[script, env]])
        else:
            other.append([f"{script} {flags}".strip(), env, f"{int(steps):,}", *cells])
    columns = ["Mean", "95% interval", "Seeds 11, 12, ...", "Seconds"]
    return {
        "returns": table(["Task", "Script", *columns, "Best published"], sorted(main)),
        "other returns": table(["Script and changed settings", "Task", "Steps", *columns], other),
        "machines": "".join(f"- {machine}\n" for machine in sorted({row["machine"] for row in read("returns")})),
    }


def speed_table(contenders: list[dict[str, str]]) -> str:
    rows = [
        [row["group"], row["env"], row["name"], f"{int(row['steps_per_second']):,}", f"{row['ratio']}x"]
        + [row["startup_seconds"], f"{int(row['peak_mb']):,}"]
        for row in contenders
        if row["group"] != "race"
    ]
    return table(["Group", "Task", "Contender", "Steps/s", "Ratio", "Start-up (s)", "Peak MB"], rows)


def speed_machines(contenders: list[dict[str, str]]) -> str:
    return "".join(f"- {'; '.join(sorted({row[fact] for row in contenders}))}\n" for fact in ("processor", "library"))


def speed_tables() -> dict[str, str]:
    every, latency = read("speed"), read("latency")
    speed, gpu = [row for row in every if row["device"] == "cpu"], [row for row in every if row["device"] != "cpu"]
    gpu_rows = [[row["group"], row["name"], f"{int(row['steps_per_second']):,}", f"{row['ratio']}x"] for row in gpu]
    untuned = [row for row in speed if row["env"] not in ("HalfCheetah-v5", "CartPole-v1")]
    race = [
        [row["name"], row["reached"], f"{int(row['steps']):,}", row["seconds"], f"{row['ratio']}x"]
        for row in speed
        if row["group"] == "race"
    ]
    return {
        "speed": speed_table([row for row in speed if row not in untuned]),
        "untuned speed": speed_table(untuned),
        "race": table(["Contender", "Reached", "Steps", "Seconds", "Ratio"], race),
        "speed machines": speed_machines(speed),
        "older speed": speed_table(read("older_cpu")),
        "older machines": speed_machines(read("older_cpu")),
        "gpu speed": table(["Group", "Contender", "Steps/s", "Ratio"], gpu_rows),
        "gpu machines": speed_machines(gpu),
        "latency": table([name.capitalize() for name in latency[0]], [row.values() for row in latency]),
    }


def rendered_page() -> str:
    tables = return_tables() | speed_tables()
    block = re.compile(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", re.S)
    return block.sub(lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]}<!-- end -->", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    if sys.argv[1:]:
        add_runs([Path(folder) for folder in sys.argv[1:]])
    PAGE.write_text(rendered_page(), "utf-8")
