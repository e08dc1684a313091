"""Runs our scripts beside Stable-Baselines3 and SBX, one process at a time. Use a quiet machine.

pip install ".[peers]" && python benchmarks/speed.py --groups sac ppo
"""

import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import tyro

contest = itemgetter("group", "env", "device")
SB3, SBX = "stable_baselines3", "sbx"


@dataclass
class Args:
    # "race" is left out, because it is long.
    groups: tuple[str, ...] = ("sac", "ppo", "a2c", "reinforce", "td3", "a3c", "a2c_discrete")
    env_id: str = "HalfCheetah-v5"
    device: str = "cpu"  # or cuda, for the peers too
    skip: tuple[str, ...] = ()  # leave out the contenders whose names hold any of these words
    scale: float = 1.0  # multiplies the length of every run
    csv: Path | None = None  # write the rows here; rows of other groups, environments and devices stay


@dataclass
class Case:
    name: str
    library: str
    algorithm: str
    steps: int
    warm_steps: int  # the clock starts after these, which hold the first updates and so the compiling
    settings: dict[str, Any] = field(default_factory=dict)
    baseline: bool = False  # ratios are to the fastest baseline of the group
    copies: int = 1  # run at once; the row is the slowest's
    until_return: float | None = None
    until_seconds: float | None = None


# The peers' defaults are the papers' settings, so one run of a peer serves for both comparisons.
SAC_PAPER: dict[str, Any] = {
    "hidden_size": 256,
    "batch_size": 256,
    "policy_frequency": 1,
    "learning_rate": 3e-4,
    "tau": 0.005,
}
SAC_PAPER |= {"anneal_lr": False, "normalize": False, "recent_share": 0, "learning_starts": 100, "threads": 2}
PPO_PAPER: dict[str, Any] = {
    "num_envs": 1,
    "num_steps": 2048,
    "num_minibatches": 32,
    "update_epochs": 10,
    "hidden_size": 64,
    "anneal_lr": False,
}
PPO_PAPER |= {"learning_rate": 3e-4, "critic_learning_rate": 3e-4, "max_kl": 0}
A2C_PAPER = {"num_envs": 16, "num_steps": 5}
UNCOMPILED = {"compile": False}
FLOAT32 = {"bfloat16": False}
ON_CPU = {"device": "cpu"}  # for scale, when the others are on a GPU
GROUPS = {
    "sac": [
        Case("Stable-Baselines3", SB3, "SAC", 2_000, 200, baseline=True),
        Case("SBX", SBX, "SAC", 4_000, 200, baseline=True),
        Case("ours, identical settings, bfloat16", "ours", "sac_continuous", 8_000, 200, SAC_PAPER),
        Case("ours, identical settings, float32", "ours", "sac_continuous", 4_000, 200, SAC_PAPER | FLOAT32),
        Case(
            "ours, identical settings, float32, uncompiled",
            "ours",
            "sac_continuous",
            3_000,
            200,
            SAC_PAPER | FLOAT32 | UNCOMPILED,
        ),
        Case("ours, defaults, bfloat16", "ours", "sac_continuous", 25_000, 5_100),
        Case("ours, defaults, float32", "ours", "sac_continuous", 20_000, 5_100, FLOAT32),
        Case("ours, defaults, bfloat16, uncompiled", "ours", "sac_continuous", 10_000, 5_100, UNCOMPILED),
        Case("ours, defaults, bfloat16, two at once", "ours", "sac_continuous", 20_000, 5_100, copies=2),
        Case("ours, defaults, float32, on the CPU", "ours", "sac_continuous", 20_000, 5_100, FLOAT32 | ON_CPU),
    ],
    "ppo": [
        Case("Stable-Baselines3", SB3, "PPO", 20_480, 2_048, baseline=True),
        Case("SBX", SBX, "PPO", 20_480, 2_048, baseline=True),
        Case("ours, identical settings", "ours", "ppo_continuous", 102_400, 2_047, PPO_PAPER),
        Case("ours, identical settings, uncompiled", "ours", "ppo_continuous", 30_720, 2_047, PPO_PAPER | UNCOMPILED),
        Case("ours, defaults", "ours", "ppo_continuous", 250_000, 1),
        Case("ours, defaults, uncompiled", "ours", "ppo_continuous", 100_000, 1, UNCOMPILED),
        Case("ours, defaults, two at once", "ours", "ppo_continuous", 250_000, 1, copies=2),
        Case("ours, defaults, on the CPU", "ours", "ppo_continuous", 250_000, 1, ON_CPU),
    ],
    "a2c": [
        Case("Stable-Baselines3, 16 × 5", SB3, "A2C", 120_000, 80, {"num_envs": 16}, baseline=True),
        Case("ours, identical settings", "ours", "a2c_continuous", 250_000, 1, A2C_PAPER),
        Case("ours, identical settings, uncompiled", "ours", "a2c_continuous", 160_000, 1, A2C_PAPER | UNCOMPILED),
        Case("ours, defaults", "ours", "a2c_continuous", 250_000, 1),
    ],
    "reinforce": [
        Case("a bare loop over the environment", "gymnasium", "", 250_000, 0, baseline=True),
        Case("the same, with MuJoCo's profiler off", "gymnasium", "", 250_000, 0, {"profiler": False}),
        Case("ours, defaults", "ours", "reinforce", 250_000, 1),
    ],
    "td3": [
        Case("Stable-Baselines3", SB3, "TD3", 2_000, 200, baseline=True),
        Case("SBX", SBX, "TD3", 5_000, 200, baseline=True),
        Case("ours, defaults, bfloat16", "ours", "td3_continuous", 25_000, 5_100),
        Case("ours, defaults, float32", "ours", "td3_continuous", 20_000, 5_100, FLOAT32),
    ],
    "a3c": [
        Case("ours, one worker", "ours", "a3c_continuous", 250_000, 10_000, {"num_workers": 1}, baseline=True),
        Case("ours, two workers", "ours", "a3c_continuous", 250_000, 10_000, {"num_workers": 2}),
    ],
    "a2c_discrete": [
        Case("Stable-Baselines3, 16 × 5", SB3, "A2C", 160_000, 80, {"num_envs": 16}, baseline=True),
        Case("ours, identical settings", "ours", "a2c_discrete", 300_000, 1, A2C_PAPER),
    ],
    "race": [
        Case("SBX", SBX, "SAC", 1_000_000, 200, baseline=True, until_return=5_000, until_seconds=600),
        Case("ours, defaults, bfloat16", "ours", "sac_continuous", 1_000_000, 5_100, until_return=5_000),
    ],
}


def processor() -> str:
    about = torch.cpu.get_capabilities()
    native = "with" if about.get("avx512_bf16") else "without"
    return f"{about['cpu_name']}, {about['num_logical_cores']} cores, {native} native bfloat16"


def measure(case: Case, env_id: str, device: str) -> dict[str, Any]:
    job = asdict(case) | {"env_id": env_id, "launched": time.time(), "settings": {"device": device} | case.settings}
    command = [sys.executable, str(Path(__file__).with_name("contender.py")), json.dumps(job)]
    env = os.environ | {"JAX_PLATFORMS": device}  # SBX ignores its own device setting
    with ThreadPoolExecutor(case.copies) as pool:
        run = partial(subprocess.run, capture_output=True, text=True, env=env)
        results = list(pool.map(run, [command] * case.copies))
    for result in results:
        if result.returncode:
            sys.exit(f"error: {case.name} failed:\n{result.stderr}")
    return min((json.loads(result.stdout.splitlines()[-1]) for result in results), key=itemgetter("steps_per_second"))


def measure_group(group: str, args: Args) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    env_id = "CartPole-v1" if group == "a2c_discrete" else args.env_id
    skip = (*args.skip, "on the CPU" if args.device == "cpu" else "bfloat16")  # we use bfloat16 only on a CPU
    cases = [case for case in GROUPS[group] if not any(word in case.name for word in skip)]
    machine = processor() + ("" if args.device == "cpu" else f", {torch.cuda.get_device_name(args.device)}")
    for case in cases:
        steps = case.warm_steps + int((case.steps - case.warm_steps) * args.scale)
        if case.library == "ours" and case.settings.get("compile", True):  # fills the compile cache
            measure(replace(case, steps=case.warm_steps + min(case.steps // 50, 5_000)), env_id, args.device)
        library = {"ours": "torch", SBX: "sbx-rl"}.get(case.library, case.library)
        row = {"group": group, "env": env_id, "device": args.device, "name": case.name}
        row |= measure(replace(case, steps=steps), env_id, args.device)
        rows.append(row | {"library": f"{library} {version(library)}", "processor": machine})
    baselines = [row for row, case in zip(rows, cases) if case.baseline]
    for row in rows:
        if group == "race":
            row["ratio"] = round(min(other["seconds"] for other in baselines) / row["seconds"], 2)
        else:
            row["ratio"] = round(row["steps_per_second"] / max(other["steps_per_second"] for other in baselines), 2)
        print(
            f"{group:<13}{row['name']:<48}{row['steps_per_second']:>7,} steps/s {row['ratio']:>6.2f}x"
            f"{row['startup_seconds']:>6.1f} s to start {row['peak_mb']:>5,} MB",
            flush=True,
        )
    return rows


def main(args: Args) -> None:
    if unknown := set(args.groups) - set(GROUPS):
        sys.exit(f"error: no group named {', '.join(unknown)}. There are: {', '.join(GROUPS)}")
    print(f"{processor()}; {args.env_id}", flush=True)
    for group in args.groups:
        rows = measure_group(group, args)
        if args.csv:
            old = list(csv.DictReader(args.csv.read_text("utf-8-sig").splitlines())) if args.csv.exists() else []
            with args.csv.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows([row for row in old if contest(row) != contest(rows[0])] + rows)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
