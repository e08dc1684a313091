import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ppo, python, sac, scalars, train_small
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

import plot_compare

TAG = "charts/episodic_return"


def write_events(folder, points, tag=TAG, **options):
    with SummaryWriter(str(folder), **options) as writer:
        for step, value in points:
            writer.add_scalar(tag, value, step)


def write_run(folder, points, algorithm="sac", env_id="Task-v0", seed=1, **settings):
    write_events(Path("runs", folder), points)
    config = {"algorithm": algorithm, "args": {"env_id": env_id, "seed": seed} | settings}
    Path("runs", folder, "config.json").write_text(json.dumps(config))


def ramp(end, slope=1.0, offset=0.0):
    return [(step, offset + slope * step) for step in range(1000, end + 1, 1000)]


def curves(*words):
    """Runs the command, and returns its CSV as {algorithm: {step: (mean, low, high, seeds)}}."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["plot_compare.py", *map(str, words), "--csv", "out.csv"])
        plot_compare.main()
    result = {}
    for _, algorithm, step, *stats in list(csv.reader(Path("out.csv").read_text("utf-8").splitlines()))[1:]:
        result.setdefault(algorithm, {})[float(step)] = tuple(map(float, stats))
    return result


def test_the_mean_of_the_last_ten_episodes_over_seeds(capsys):
    for seed in (1, 2, 3):
        write_run(f"deep/er/{seed}", ramp(20_000, offset=300 * seed), seed=seed)
    assert curves() == {"sac": {10_000: (6100, 5800, 6400, 3), 20_000: (16_100, 15_800, 16_400, 3)}}
    assert Path("out.csv").read_text().startswith("env,algorithm,step,mean,low,high,seeds\n")
    assert capsys.readouterr().out.splitlines()[1].split() == [
        "Task-v0",
        "sac",
        "3",
        "20,000",
        "16100",
        "15800",
        "to",
        "16400",
    ]


def test_the_interval_approaches_the_normal_one():
    values = np.random.default_rng(1).normal(size=400)
    mean, low, high = plot_compare.mean_and_interval(values)
    assert [mean - low, high - mean] == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.08)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(-99, 99)), min_size=1), st.integers(1, 12))
def test_trailing_means(points, window):
    points.sort(key=lambda point: point[0])
    result = plot_compare.trailing_means(*np.array(points).T, np.arange(51), window)
    recent = [[value for at, value in points if at <= step][-window:] for step in range(51)]
    np.testing.assert_allclose(result, [sum(r) / len(r) if r else np.nan for r in recent])


@given(st.lists(st.tuples(st.integers(0, 20), st.lists(st.integers(0, 3), max_size=8)), min_size=1, max_size=4))
def test_any_chain_of_resumes_reads_as_one_history(parts):
    expected = []
    with tempfile.TemporaryDirectory() as folder:
        for part, (first, gaps) in enumerate(parts):
            points = [(first + int(gap), 100 * part + i) for i, gap in enumerate(np.cumsum(gaps))]
            write_events(folder, points, purge_step=first)
            expected = [point for point in expected if point[0] < first] + points
        log = plot_compare.read_log(Path(folder), TAG)
    assert [(step, value) for step, _, value in log.points] == expected
    assert (np.diff(log.clock, axis=0) >= 0).all()


@given(st.integers(0, 2000), st.booleans())
def test_a_torn_log_is_read_so_far_and_a_damaged_one_is_noticed(position, torn):
    with tempfile.TemporaryDirectory() as folder:
        write_events(folder, ramp(40_000))
        (file,) = Path(folder).iterdir()
        data = bytearray(file.read_bytes())
        if torn:
            file.write_bytes(data[:position])
            assert plot_compare.read_log(Path(folder), TAG).points[:, 2].tolist() == [v for _, v in seen(folder)]
        else:
            data[position] ^= 0x10
            file.write_bytes(data)
            with pytest.raises(ValueError, match="damaged"):
                plot_compare.read_log(Path(folder), TAG)


def seen(folder):
    try:
        return scalars(folder, TAG)
    except KeyError:
        return []


def test_every_episode_counts():
    write_run("a", [(step, step % 7) for step in range(1, 14_001)])
    assert curves("--every=1.4e4", "--window=14000")["sac"] == {14_000: (3, 3, 3, 1)}


def test_new_style_scalars():
    with SummaryWriter("runs/a") as writer:
        writer.add_scalar(TAG, 5, 10, new_style=True)
    assert curves() == {"a": {10: (5, 5, 5, 1)}}


def test_different_settings_are_drawn_apart_and_reruns_count_once(capsys):
    write_run("a", ramp(10_000, 0, 1), gamma=0.9, tau=1, log_dir="x")
    write_run("b", ramp(10_000, 0, 3), gamma=0.9, tau=1, log_dir="y", seed=2)
    write_run("c", ramp(5_000, 0, 99), gamma=0.9, tau=1, seed=2)
    write_run("d", ramp(10_000, 0, 7), gamma=0.5, tau=1)
    assert curves("runs", "runs/a") == {
        "sac, gamma=0.5": {10_000: (7, 7, 7, 1)},
        "sac, gamma=0.9": {10_000: (2, 1, 3, 2)},
    }
    assert capsys.readouterr().err == "warning: left out runs/c: it repeats the seed and settings of runs/b\n"


def test_a_threshold_that_only_the_survivors_reach_says_so(capsys):
    write_run("a", ramp(20_000, 0, 100))
    write_run("b", ramp(10_000, 0, 0), seed=2)
    write_run("c", ramp(2_000, 0, 0), seed=3)
    Path("runs/a/._events.out.tfevents.1").write_bytes(bytes(range(99)))  # as macOS leaves on shared drives
    assert [point[3] for point in curves("--thresholds=90")["sac"].values()] == [3, 2, 1]
    assert "(only 1 of 3 seeds ran that far)" in capsys.readouterr().out


def test_a_short_run_is_not_extended():
    write_run("a", ramp(30_000, 0, 1))
    write_run("b", ramp(19_000, 0, 3), seed=2)
    assert curves()["sac"] == {10_000: (2, 1, 3, 2), 20_000: (1, 1, 1, 1), 30_000: (1, 1, 1, 1)}


def write_timed(monkeypatch, folder, started, points, **options):
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: started)
        writer = SummaryWriter(f"runs/{folder}", **options)
    for step, seconds, value in points:
        writer.add_scalar(TAG, value, step, walltime=started + seconds)
    writer.close()


def test_time_leaves_out_the_pause_and_thresholds_say_who_was_first(monkeypatch, capsys):
    write_timed(monkeypatch, "slow", 1000.0, [(10, 40, -400), (20, 80, 999)])
    write_timed(monkeypatch, "slow", 9000.0, [(20, 60, -300)], purge_step=11)
    write_timed(monkeypatch, "quick", 1000.0, [(10, 1, -900), (20, 2, -800), (30, 3, 0)])
    result = curves("--x=time", "--every=10", "--window=1", "--thresholds", "−300", "5")
    assert (max(result["slow"]), max(result["quick"])) == (100, 3)
    output = capsys.readouterr().out
    assert "quick: 30 steps, 3.0 s\n  slow: 20 steps, 100.0 s\n  first by steps: slow\n  first by time: quick" in output
    assert "quick: not reached\n  slow: not reached" in output


def test_empty_and_damaged_runs_are_named_and_the_rest_drawn(capsys):
    write_run("good", ramp(10_000))
    write_run("empty", [], seed=2)
    write_run("damaged", ramp(10_000), seed=3)
    write_run("bad config", ramp(10_000), seed=4)
    (file,) = Path("runs/damaged").glob("events*")
    file.write_bytes(file.read_bytes().replace(b"charts", b"chArts", 1))
    Path("runs/bad config/config.json").write_text("{")
    assert curves()["sac"][10_000][3] == 1
    assert [line.split(":")[1] for line in capsys.readouterr().err.splitlines()] == [
        f" left out runs/{name}" for name in ("bad config", "damaged", "empty")
    ]


def test_errors_list_what_was_found():
    Path("runs/notes").mkdir(parents=True)
    with pytest.raises(SystemExit, match="no TensorBoard logs in runs. Found: runs/notes"):
        curves()
    write_run("a", ramp(10_000))
    for words, message in [
        (["--tag=loss"], f"no run has the tag loss. Found: {TAG}"),
        (["absent"], "no such folder: absent"),
        (["--output=a.doc"], "must end in"),
        (["--every=0"], "--every"),
    ]:
        with pytest.raises(SystemExit, match=message):
            curves(*words)


@pytest.mark.parametrize(("name", "magic"), [("a.png", b"\x89PNG"), ("b/a.pdf", b"%PDF"), ("a.svg", b"<?xml")])
def test_formats_and_awkward_names(name, magic):
    write_run("a", ramp(10_000), algorithm="=1+1 é $\\nonsense$", env_id="@$x^$")
    assert list(curves("--output", name)) == ["'=1+1 é $\\nonsense$"]
    assert Path("out.csv").read_text("utf-8").splitlines()[1].startswith("'@$x^$,")
    assert Path(name).read_bytes().startswith(magic)


def test_our_own_runs_and_the_entropy_target():
    for seed in (1, 2):
        train_small(sac, "Lopsided", seed=seed)
    ppo.train(ppo.Args(resume=train_small(ppo, "Lopsided"), total_timesteps=400))
    assert "ppo_continuous  1      400" in python(plot_compare.__file__).stdout
    args = plot_compare.Args(tag="losses/entropy")
    ((env, groups),) = plot_compare.group_runs(plot_compare.read_runs(args)).items()
    panels = {env: {label: plot_compare.make_curve(runs, "steps", args) for label, runs in groups.items()}}
    (axes,) = plot_compare.draw(panels, args).axes
    legend = [text.get_text() for text in axes.get_legend().get_texts()]
    assert legend == ["ppo_continuous (1 seed)", "sac_continuous (2 seeds)", "target -3"]
    assert axes.lines[-1].get_ydata() == [-3, -3]


def test_cleanrl_logs(capsys):
    for seed, gamma in [(1, 0.9), (2, 0.9), (3, 0.5)]:
        with SummaryWriter(f"runs/Hopper-v4__ppo__{seed}__1700000000") as writer:
            rows = f"|exp_name|ppo|\n|seed|{seed}|\n|env_id|Hopper-v4|\n|gamma|{gamma}|"
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
            writer.add_scalar(TAG, seed, 10_000)
            writer.add_scalar("eval/episodic_return", 50, 0)
    assert curves() == {
        "CleanRL ppo, gamma=0.5": {10_000: (3, 3, 3, 1)},
        "CleanRL ppo, gamma=0.9": {10_000: (1.5, 1, 2, 2)},
    }
    with pytest.raises(SystemExit):
        curves("--tag=eval/episodic_return")
    assert "by episode, not by step" in capsys.readouterr().err


@pytest.mark.slow
def test_logs_that_stable_baselines3_wrote():
    from stable_baselines3 import PPO

    for seed, name in [(1, "PPO"), (2, "PPO"), (1, "CartPole-v1__theirs__1"), (2, "CartPole-v1__theirs__2")]:
        PPO("MlpPolicy", "CartPole-v1", n_steps=128, seed=seed, tensorboard_log="runs").learn(512, tb_log_name=name)
    result = curves("--every=256", "--env-id=CartPole-v1")
    last = [scalars(f"runs/PPO_{n}", "rollout/ep_rew_mean")[-1][1] for n in (1, 2)]
    assert [result[f"SB3 PPO_{n}"][512][0] for n in (1, 2)] == pytest.approx(last)
    assert result["theirs"][512][::3] == pytest.approx((np.mean(last), 2))
    assert {line.split(",")[0] for line in Path("out.csv").read_text().splitlines()[1:]} == {"CartPole-v1"}
