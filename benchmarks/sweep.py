"""Runs scripts × environments × seeds, here or on Slurm. Any other flag goes to the scripts.

    python benchmarks/sweep.py --scripts sac_continuous ppo_continuous --seeds 1 2 3 --total-timesteps 1e6

Run it again, and it skips what has finished and resumes what was interrupted.
"""

import argparse
import hashlib
import itertools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout  # comes with torch

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Job:
    script: Path
    flags: list[str]
    folder: Path  # holds its run, its output and, once it has finished, a file named "done"
    process: subprocess.Popen | None = None
    cancelled: bool = False

    def __call__(self, in_child: Callable[[], Any] | None = None) -> str | None:
        """Trains or resumes. Returns what went wrong, if anything."""
        if self.cancelled:
            return "not started"
        self.folder.mkdir(parents=True, exist_ok=True)
        output = self.folder / "output.txt"
        try:
            with FileLock(self.folder / "lock", timeout=0), output.open("ab") as log:
                runs = sorted(file.parent for file in self.folder.glob("*/checkpoint.pt"))
                flags = ["--resume", str(runs[-1])] if runs else [*self.flags, "--log-dir", str(self.folder)]
                command = [sys.executable, str(self.script), *flags]
                self.process = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=in_child)
                code = self.process.wait()
        except Timeout:
            return "another sweep is running it"
        if code:
            last_line = output.read_text(errors="replace").strip().rpartition("\n")[2]
            return f"exit code {code}, see {output}\n  {last_line}"
        (self.folder / "done").touch()
        return None

    def cancel(self) -> None:
        self.cancelled = True
        if self.process:
            self.process.terminate()


@dataclass
class SlurmJob:
    job: Job

    def __call__(self) -> str | None:
        signal.signal(signal.SIGTERM, lambda *_: self.job.cancel())
        # Slurm sends USR2 to every process as the time limit nears. It must not kill the script unsaved.
        problem = self.job(in_child=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
        if problem and self.job.cancelled:
            os._exit(143)  # pre-empted: leave no result, since the requeued job will give it
        return problem

    def checkpoint(self) -> Any:
        """submitit calls this near the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        self.job.cancel()
        if self.job.process:
            os.waitpid(self.job.process.pid, 0)
        return DelayedSubmission(SlurmJob(Job(self.job.script, self.job.flags, self.job.folder)))


def find_script(name: str) -> Path:
    for folder in (Path(), ROOT, ROOT / "variants"):
        if (path := folder / f"{name.removesuffix('.py')}.py").is_file():
            return path.resolve()
    raise argparse.ArgumentTypeError(f"no script named {name}")


def make_jobs(args: argparse.Namespace, flags: list[str]) -> list[Job]:
    jobs = {}
    for script, env_id, seed in itertools.product(args.scripts, args.env_ids, args.seeds):
        own = ["--env-id", env_id, "--seed", str(seed), *flags]
        identity = repr([os.path.relpath(script, ROOT), own])  # other flags make another job
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        name = re.sub(r"[^\w.-]", "-", f"{script.stem}-{env_id}-{seed}-{digest}")
        jobs[name] = Job(script, own, args.log_dir.expanduser().resolve() / name)
    return list(jobs.values())


def submit_to_slurm(jobs: list[Job], args: argparse.Namespace) -> list[Any]:
    try:
        import submitit
    except ImportError:
        sys.exit('error: --slurm needs submitit: pip install ".[slurm]"')
    executor = submitit.SlurmExecutor(args.log_dir.expanduser() / "slurm", max_num_timeout=100)
    options = dict(option.partition("=")[::2] for option in args.sbatch)
    executor.update_parameters(time=args.slurm_minutes, additional_parameters={"requeue": True} | options)
    return executor.submit_array([SlurmJob(job) for job in jobs])


def main() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--scripts", nargs="+", type=find_script, required=True, help="names or paths")
    parser.add_argument("--env-ids", "--env-id", nargs="+", default=["HalfCheetah-v5"])
    parser.add_argument("--seeds", "--seed", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--log-dir", type=Path, default=Path("runs"))
    parser.add_argument("--jobs", type=int, default=cores, help="local jobs at once; one a core by default")
    parser.add_argument("--slurm", action="store_true", help="submit a job array, and wait for it")
    parser.add_argument("--slurm-minutes", type=int, default=120, help="time limit; a job that nears it is requeued")
    parser.add_argument("--sbatch", nargs="+", default=[], metavar="KEY=VALUE", help="such as partition=cpu mem=2G")
    args, flags = parser.parse_known_args()
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    everything = make_jobs(args, flags)
    jobs = [job for job in everything if not (job.folder / "done").exists()]
    print(f"{len(jobs)} to run, {len(everything) - len(jobs)} already finished", flush=True)

    failures = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        if args.slurm and jobs:
            futures = submit_to_slurm(jobs, args)
        else:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: list(map(Job.cancel, jobs)))
            futures = [pool.submit(job) for job in jobs]
        for job, future in zip(jobs, futures):
            problem = future.exception() or future.result()
            failures += bool(problem)
            print(f"{job.folder.name}: " + (f"FAILED: {problem}" if problem else "finished"), flush=True)
    sys.exit(f"error: {failures} of {len(jobs)} jobs did not finish" if failures else 0)


if __name__ == "__main__":
    main()
