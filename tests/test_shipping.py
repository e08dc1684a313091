"""Evaluation, export, video, tracking and use from Python."""

import ctypes.util
import json
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
import toy_envs
from helpers import ALL, a2c_discrete, checkpoint, each, finish, main, ppo, python, sac, scalars, start, train_small


@each(ALL)
def test_load_policy_gives_the_actions_that_evaluation_took(script, monkeypatch, capsys):
    played, step = [], toy_envs.Toy.step

    def recording(self, action):
        played.append((self.observe(), action))
        return step(self, action)

    monkeypatch.setattr(toy_envs.Toy, "step", recording)
    run = train_small(script, eval_episodes=6)
    for obs, action in played[-6:]:
        assert np.array_equal(script.load_policy(run)(torch.tensor(obs[None]))[0], action)
    (at_the_end,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Return")]
    main(script, "--evaluate", run)
    assert capsys.readouterr().out == at_the_end + "\n"


def test_exported_policies_run_without_our_files():
    expected = {}
    for script in ALL:
        env_id, size = ("CartPole-v1", 4) if script is a2c_discrete else ("Pendulum-v1", 3)
        policy, obs = script.load_policy(train_small(script, env_id=env_id)), torch.randn(5, size)
        program = torch.export.export(policy, (obs[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
        torch.export.save(program, f"{script.ALGORITHM}.pt2")
        expected[script.ALGORITHM] = obs, policy(obs)
    torch.save(expected, "expected.pt")
    check = """import torch
for name, (obs, action) in torch.load("expected.pt").items():
    torch.testing.assert_close(torch.export.load(f"{name}.pt2").module()(obs), action)"""
    python("-I", "-c", check)


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
def test_video_without_a_display():
    run = train_small(sac, env_id="HalfCheetah-v5", max_episode_steps=12)
    result = python(sac.__file__, "--evaluate", run, "--capture-video", env={"MUJOCO_GL": "osmesa", "DISPLAY": ""})
    assert result.stderr == "" and f"Video: {run / 'video.mp4'}" in result.stdout
    with imageio.get_reader(run / "video.mp4") as video:
        frames = [frame for frame in video.iter_data()]
    assert len(frames) == 12 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


def test_video_of_an_environment_that_cannot_render_is_explained():
    result = finish(start(ppo.__file__, "--evaluate", train_small(ppo), "--capture-video"))
    assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith("error: cannot ")


def test_training_off_the_main_thread_and_with_numpy_settings():
    handler = signal.getsignal(signal.SIGINT)
    settings = {"gamma": np.float64(0.9), "seed": np.int64(3), "total_timesteps": 2e2, "log_dir": "elsewhere"}
    with ThreadPoolExecutor() as pool:
        threaded = pool.submit(train_small, ppo, **settings).result()
    torch.testing.assert_close(checkpoint(threaded)["agent"], checkpoint(train_small(ppo, **settings))["agent"])
    assert signal.getsignal(signal.SIGINT) is handler


def test_importing_has_no_side_effects():
    check = f"""import sys, signal, torch
sys.path.append({str(Path(sac.__file__).parent)!r})
state = lambda: (torch.get_rng_state().tolist(), torch.get_num_threads(), signal.getsignal(signal.SIGTERM))
before = state()
import reinforce, a2c_continuous, ppo_continuous, sac_continuous
assert state() == before and "wandb" not in sys.modules"""
    result = python("-c", check)
    assert result.stdout + result.stderr == "" and not list(Path().iterdir())


def wandb_records(file):
    """wandb has no reader in Python. Past a 7-byte header the file is a LevelDB log: chunks in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last chunk of one
            yield Record.FromString(record)
            record = b""
        if -at % 32768 < 7:
            at += -at % 32768


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_gets_the_same_scalars_and_settings_and_a_resume_continues_them():
    run = train_small(ppo, "Lottery", track=True, gamma=0.5)
    python(ppo.__file__, "--resume", run, "--total-timesteps=400")
    records = [record for file in sorted(run.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(file)]
    assert [record.run.run_id for record in records if record.HasField("run")] == [checkpoint(run)["id"]] * 2
    config = as_dict(item for record in records for item in record.config.update)
    assert (config["gamma"], config["total_timesteps"]) == (0.5, 400)
    assert {record.metric.step_metric for record in records if record.metric.glob_name} == {"global_step"}
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for tag in ("charts/episodic_return", "losses/entropy", "eval/episodic_return"):
        np.testing.assert_allclose(
            [(row["global_step"], row[tag]) for row in rows if tag in row], scalars(run, tag), 1e-6
        )


def test_a_run_from_a_device_that_is_absent_here_evaluates(capsys):
    run = train_small(sac, "GlobalRandom")
    stored = torch.load(run / "policy.pt")
    torch.save(stored | {"args": stored["args"] | {"device": "cuda:99"}}, run / "policy.pt")
    trained = capsys.readouterr().out
    main(sac, "--evaluate", run)
    assert capsys.readouterr().out in trained
    returns = sac.evaluate(sac.load_policy(run), sac.prepare(sac.Args(evaluate=run)))
    assert sac.summary(returns) in trained
