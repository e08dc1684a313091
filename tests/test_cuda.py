from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import OFF_POLICY, ONE_PROCESS, checkpoint, each, needs_cuda, ppo, train_small

pytestmark = needs_cuda


@each(ONE_PROCESS)
def test_a_run_learns_in_cuda_graphs_and_moves_between_devices(script, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    steps = 600 if script in OFF_POLICY else 2000
    run = train_small(script, total_timesteps=steps, gamma=0.5, device="cuda", compile=True)
    assert len(replays) > 400
    script.train(script.Args(resume=run, total_timesteps=steps + 40, device="cpu", compile=False))
    script.train(script.Args(resume=run, total_timesteps=steps + 80, device="cuda"))
    assert checkpoint(run)["step"] == steps + 80
    left, right = script.load_policy(run)(torch.tensor([[-1.0], [1.0]])).flatten()
    assert right - left >= 1


def test_cuda_graphs_work_twice_and_off_the_main_thread():
    first = train_small(ppo, device="cuda", compile=True)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(train_small, ppo, device="cuda", compile=True).result()
    torch.testing.assert_close(checkpoint(first)["agent"], checkpoint(second)["agent"])
