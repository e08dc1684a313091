"""Measures the time and the memory that SAC's checkpoint takes, with a full buffer. It takes SAC's flags.

python benchmarks/checkpoint.py --env-id Humanoid-v5 --buffer-size 1000000
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from contender import ROOT, peak_mb

sys.path.append(str(ROOT))
import sac_continuous as sac  # noqa: E402


def main(args: sac.Args) -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:  # on the disk that runs would go to
        args = sac.prepare(replace(args, log_dir=Path(folder), eval_episodes=1))
        envs = sac.Envs(args, 1)
        agent = sac.Agent(envs.spaces, args)
        with sac.open_run(args, envs, agent) as run:
            np.random.default_rng(0).random(dtype=np.float32, out=agent.buffer.rows)
            agent.buffer.added = len(agent.buffer.rows)
            before, started = peak_mb(), time.perf_counter()
            run.checkpoint()
            seconds, size = time.perf_counter() - started, (run.folder / "checkpoint.pt").stat().st_size
    print(f"{size / 2**20:,.0f} MB in {seconds:.2f} s, which is {seconds / args.checkpoint_seconds:.2%} of the time")
    print(f"Peak memory: {before:,} MB before, {peak_mb():,} MB after")


if __name__ == "__main__":
    main(tyro.cli(sac.Args, description=__doc__))
