import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import a2c_discrete
import a3c_continuous as a3c
import pytest
import td3_continuous as td3
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import a2c_continuous as a2c
import ppo_continuous as ppo
import reinforce
import sac_continuous as sac

ROOT = Path(__file__).parents[1]
ACTOR_CRITIC = [a2c, ppo, a2c_discrete, a3c]
OFF_POLICY = [sac, td3]
ALL = [reinforce, *ACTOR_CRITIC, *OFF_POLICY]
CONTINUOUS = [script for script in ALL if script is not a2c_discrete]
ONE_PROCESS = [script for script in ALL if script is not a3c]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Enough for the toy environments, and quick. Each script takes those that it has.
SMALL = {
    "compile": False,
    "hidden_size": 32,
    "learning_rate": 1e-2,
    "critic_learning_rate": 1e-2,
    "num_envs": 4,
    "num_steps": 8,
    "num_minibatches": 2,
    "update_epochs": 2,
    "learning_starts": 100,
    "batch_size": 64,
    "tau": 0.1,
    "eval_episodes": 2,
    "total_timesteps": 200,
}


def each(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.ALGORITHM)


def small_args(script, toy="ByBoth", **settings):
    env_id = f"toy_envs:{toy}{'Discrete' * (script is a2c_discrete)}-v0"
    names = {field.name for field in dataclasses.fields(script.Args)}
    defaults = {name: value for name, value in SMALL.items() if name in names}
    return script.Args(**(defaults | {"env_id": env_id} | settings))


def train_small(script, toy="ByBoth", **settings):
    return script.train(small_args(script, toy, **settings))


def small_flags(script, toy="ByBoth", **settings):
    args = small_args(script, toy, **settings)
    values = {name.replace("_", "-"): getattr(args, name) for name in args.given}
    return [f"--{'no-' * (not v)}{name}" if isinstance(v, bool) else f"--{name}={v}" for name, v in values.items()]


def new_agent(script, args):
    torch.manual_seed(0)
    return script.Agent(script.Envs(args, 1).spaces, args)


def checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def stored_agent(script, run):
    agent = new_agent(script, script.Args(**checkpoint(run)["args"]))
    agent.load_state_dict(checkpoint(run)["agent"])
    return agent.eval().requires_grad_(False)


def scalars(run, tag):
    """(step, value) pairs, as TensorBoard itself reads them."""
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def start(*words, env=None, **options):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], env=env, **pipes, **options)


def finish(process, timeout=600):
    try:
        output = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def python(*words, **options):
    result = finish(start(*words, **options))
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def main(script, *words):
    """The command line, in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script.__file__, *map(str, words)])
        script.main()


def only_run(root="runs"):
    (config,) = Path(root).rglob("config.json")
    return config.parent


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def wait_for_checkpoint(step, root="runs"):
    wait_for(lambda: any(checkpoint(file.parent)["step"] >= step for file in Path(root).rglob("checkpoint.pt")))
