import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    ALL,
    OFF_POLICY,
    ROOT,
    a3c,
    checkpoint,
    each,
    finish,
    main,
    only_run,
    ppo,
    sac,
    scalars,
    small_flags,
    start,
    train_small,
    wait_for_checkpoint,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def episode_steps(run):
    return [step for step, _ in scalars(run, "charts/episodic_return")]


@each(ALL)
def test_resuming_restores_the_whole_agent(script):
    run = train_small(script)
    before = checkpoint(run)
    assert script.train(script.Args(resume=run)) == run
    after = checkpoint(run)
    torch.testing.assert_close(after["agent"], before["agent"], rtol=0, atol=0)
    assert (after["step"], after["id"], after["args"]) == (200, before["id"], before["args"])


@each(ALL)
def test_an_extended_run_does_not_dip(script):
    steps = 600 if script in OFF_POLICY else 2000
    run = train_small(script, total_timesteps=steps)
    main(script, "--resume", run, "--total-timesteps", steps + 200)
    assert episode_steps(run) == list(range(1, steps + 201))
    returns = torch.tensor([value for _, value in scalars(run, "charts/episodic_return")])
    untrained = returns[:steps].view(-1, 20).mean(dim=1).min()  # A3C may log a late worker's episodes first
    assert returns[steps:].mean() > returns[steps - 200 : steps].mean() - 0.15 > untrained
    assert json.loads((run / "config.json").read_text())["args"]["total_timesteps"] == steps + 200


def test_the_stored_random_state_decides_what_follows():
    run = train_small(sac, "Lottery")
    same, other = (shutil.copytree(run, Path(name)) for name in ("same", "other"))
    torch.save(checkpoint(other) | {"rng": torch.manual_seed(5).get_state()}, other / "checkpoint.pt")
    logs = [
        scalars(sac.train(sac.Args(resume=r, total_timesteps=300)), "charts/episodic_return")
        for r in (run, same, other)
    ]
    assert logs[0] == logs[1] != logs[2]
    assert len({value for _, value in logs[0]}) == 60


def test_a_flag_that_would_change_the_learning_is_refused_even_at_its_default():
    run = train_small(ppo, gamma=0.5, anneal_lr=False)
    for flag in (f"--gamma={ppo.Args.gamma}", "--anneal-lr", "--seed=2", "--total-timesteps=100"):
        with pytest.raises(SystemExit, match=f"{flag.split('=')[0]} cannot change"):
            main(ppo, "--resume", run, flag)
    with pytest.raises(ppo.RunError, match="--gamma cannot change from 0.5"):
        ppo.train(ppo.Args(resume=run, gamma=ppo.Args.gamma))
    main(ppo, "--resume", run, "--gamma=0.5", "--eval-episodes=1", "--total-timesteps=240")
    assert checkpoint(run)["step"] == 240


@posix_only
@each([sac, ppo, a3c])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_leaves_no_process(script, number):
    # Compiling makes a progress bar in each of A3C's workers, whose lock must not outlive them.
    flags = small_flags(script, total_timesteps=10**6, checkpoint_seconds=0.2, compile=script is a3c)
    process = start(script.__file__, *flags, start_new_session=True)
    wait_for_checkpoint(200)
    os.killpg(process.pid, number)
    result = finish(process)  # returns only once every process has let go of the output pipes
    run = only_run()
    step = checkpoint(run)["step"]
    assert result.returncode == 128 + number
    assert result.stderr.startswith(f"Stopped at step {step:,}. Continue: ") and result.stderr.count("\n") == 1
    assert episode_steps(run) == list(range(1, step + 1))
    resume_briefly(script, run)


def test_a_run_that_is_still_training_cannot_be_resumed():
    process = start(sac.__file__, *small_flags(sac, total_timesteps=10**6, checkpoint_seconds=0.2))
    try:
        wait_for_checkpoint(110)
        with pytest.raises(SystemExit, match="is it still training"):
            main(sac, "--resume", only_run())
        assert process.poll() is None and len(list(only_run().glob("events*"))) == 1
    finally:
        process.kill()
        finish(process)


def test_a_resume_that_fails_to_start_lets_go_of_the_run():
    run = train_small(sac)
    (run / "config.partial").mkdir()
    with pytest.raises(sac.RunError, match="cannot write") as failure:  # held on to, as a notebook does
        sac.train(sac.Args(resume=run))
    (run / "config.partial").rmdir()
    assert sac.train(sac.Args(resume=run)) == run, failure


def resume_briefly(script, run):
    """Shrinks the stored budget, resumes, and checks for one unbroken curve."""
    stored = checkpoint(run)
    total = stored["args"]["total_timesteps"] = stored["step"] + 40
    torch.save(stored, run / "checkpoint.pt")
    main(script, "--resume", run)
    assert episode_steps(run) == list(range(1, total + 1))


@posix_only
def test_a_kill_in_the_middle_of_a_save_keeps_the_previous_checkpoint():
    process = start(sac.__file__, *small_flags(sac, total_timesteps=10**6, checkpoint_seconds=0.05, hidden_size=512))
    wait_for_checkpoint(110)
    partial = only_run() / "checkpoint.partial"
    while True:
        if partial.exists():
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if partial.exists():
                break
            process.send_signal(signal.SIGCONT)
        assert process.poll() is None
    process.kill()
    finish(process)
    assert episode_steps(only_run())[-1] > checkpoint(only_run())["step"] >= 110
    resume_briefly(sac, only_run())


@posix_only
def test_a_full_disk_keeps_the_previous_checkpoint():
    import resource

    run = train_small(sac, hidden_size=128)
    whole = (run / "checkpoint.pt").read_bytes()
    limit = (len(whole) // 2,) * 2
    words = sac.__file__, "--resume", run, "--total-timesteps=220"
    result = finish(start(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)))
    assert result.stderr == f"error: cannot write {run}/checkpoint.pt: [Errno 27] File too large\n"
    assert (run / "checkpoint.pt").read_bytes() == whole
    assert not list(run.glob("*.partial"))


@each(ALL)
def test_runs_stored_in_format_1_still_open(script, capsys):
    run = shutil.copytree(ROOT / "tests/stored_runs/format_1" / script.ALGORITHM, Path("run"))
    stored = checkpoint(run)
    main(script, "--evaluate", run)
    mean = float(capsys.readouterr().out.split()[1])
    assert mean == pytest.approx(scalars(run, "eval/episodic_return")[-1][1], rel=1e-3)
    main(script, "--resume", run)
    torch.testing.assert_close(checkpoint(run)["agent"], stored["agent"], rtol=0, atol=0)
    main(script, "--resume", run, "--total-timesteps", stored["step"] + 64)
    assert checkpoint(run)["step"] == stored["step"] + 64
