import os
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, checkpoint, finish, only_run, python, scalars, start, wait_for, wait_for_checkpoint

SWEEP = ROOT / "benchmarks/sweep.py"
PPO = "--scripts", "ppo_continuous", "--no-compile", "--num-envs=2", "--checkpoint-seconds=0.1", "--update-epochs=1"
LOTTERY = "toy_envs:Lottery-v0"


def assert_one_unbroken_run(root, steps):
    run = only_run(root)
    assert checkpoint(run)["step"] == steps
    assert len(list(run.glob("events*"))) >= 2
    logged = [step for step, _ in scalars(run, "charts/episodic_return")]
    assert logged == sorted(set(logged)) and len(logged) >= steps // 5 - 4


def test_a_failure_is_reported_the_rest_go_on_and_finished_jobs_are_skipped():
    words = SWEEP, *PPO, "--env-ids", "Absent-v0", LOTTERY, "--seeds", "4", "5", "--total-timesteps=64"
    result = finish(start(*words))
    assert (result.returncode, result.stderr) == (1, "error: 2 of 4 jobs did not finish\n")
    assert result.stdout.count("cannot make Absent-v0") == result.stdout.count(": finished") == 2
    files = {file: file.stat().st_mtime_ns for file in Path("runs").rglob("checkpoint.pt")}
    assert sorted(checkpoint(file.parent)["args"]["seed"] for file in files) == [4, 5]
    assert finish(start(*words)).stdout.startswith("2 to run, 2 already finished")
    assert files == {file: file.stat().st_mtime_ns for file in Path("runs").rglob("checkpoint.pt")}


def test_an_interrupted_sweep_resumes():
    words = SWEEP, *PPO, "--env-ids", LOTTERY, "--seeds=1", "--total-timesteps=20000"
    process = start(*words)
    wait_for_checkpoint(1)
    process.send_signal(signal.SIGTERM)
    assert finish(process).returncode == 1
    assert checkpoint(only_run())["step"] < 20_000
    python(*words)
    assert_one_unbroken_run("runs", 20_000)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A one-node cluster of this test's own. Needs root, and Debian's slurmctld, slurmd, slurm-client and munge."""
    host, home = socket.gethostname().split(".")[0], tmp_path / "slurm"
    home.mkdir()
    (home / "key").write_bytes(os.urandom(128))
    (home / "key").chmod(0o600)
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (home / "slurm.conf").write_text(f"""ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
""")
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed", "log")]
    with ExitStack() as stack:
        for command in (
            ["munged", "-F", "--force", f"--socket={home}/munge", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
            wait_for((home / "munge").exists)
        stack.callback(subprocess.run, ["scancel", "--partition=main"])
        wait_for(lambda: "idle" in subprocess.getoutput("sinfo"))
        yield


@pytest.mark.slurm
def test_a_slurm_array_survives_preemption_and_its_time_limit(slurm):
    flags = "--env-ids", LOTTERY, "--seeds", "1", "2", "--total-timesteps=150000"
    process = start(SWEEP, "--slurm", *PPO, *flags)
    wait_for(lambda: len(list(Path("runs").glob("*/*/checkpoint.pt"))) == 2)
    folders = sorted(Path("runs").glob("ppo*"))
    for folder in folders:
        wait_for_checkpoint(1, folder)
    first, second = sorted(subprocess.getoutput("squeue --noheader --format=%i").split())
    subprocess.run(["scontrol", "requeue", first], check=True)  # what pre-emption does
    subprocess.run(["scancel", "--signal=USR2", second], check=True)  # what the time limit's approach does
    result = finish(process)
    assert result.returncode == 0, result.stdout + result.stderr
    for folder in folders:
        assert "Stopped at step" in (folder / "output.txt").read_text()
        assert_one_unbroken_run(folder, 150_000)
