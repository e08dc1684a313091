"""Times each script's start-up, resume and evaluation from the command line, on its default task.

python benchmarks/latency.py benchmarks/results/latency.csv
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parents[1]


def seconds(script: Path, folder: str, *flags: object) -> float:
    env, started = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}, time.perf_counter()
    subprocess.run([sys.executable, script, *map(str, flags)], cwd=folder, env=env, check=True, capture_output=True)
    return round(time.perf_counter() - started, 1)


def measure(script: Path) -> dict[str, object]:
    """Runs are just long enough to hold an update, and end with a one-episode evaluation."""
    flags = "--total-timesteps", 5_010, "--eval-episodes", 1
    with tempfile.TemporaryDirectory() as folder:
        row: dict[str, object] = {"script": script.stem}
        row["first run"] = seconds(script, folder, *flags)
        row["later runs"] = seconds(script, folder, *flags)
        row["uncompiled"] = seconds(script, folder, *flags, "--no-compile")
        run = min(Path(folder).glob("runs/*"))
        more = 5_020 if script.stem.startswith(("sac", "td3")) else 10_020
        row["resume"] = seconds(script, folder, "--resume", run, "--total-timesteps", more)
        row["evaluate"] = seconds(script, folder, "--evaluate", run, "--eval-episodes", 5)
    print(row, flush=True)
    return row


def main(csv_file: tyro.conf.Positional[Path]) -> None:
    scripts = [*sorted(ROOT.glob("*.py")), *sorted(ROOT.glob("variants/*.py"))]
    rows = [measure(script) for script in scripts if script.stem != "plot_compare"]
    with csv_file.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
