import torch
from helpers import OFF_POLICY, ONE_PROCESS, checkpoint, each, needs_cuda, train_small


@needs_cuda
@each(ONE_PROCESS)
def test_a_run_learns_on_cuda_and_moves_between_devices(script):
    steps = 600 if script in OFF_POLICY else 2000
    run = train_small(script, total_timesteps=steps, gamma=0.5, device="cuda", compile=True)
    script.train(script.Args(resume=run, total_timesteps=steps + 40, device="cpu", compile=False))
    script.train(script.Args(resume=run, total_timesteps=steps + 80, device="cuda"))
    assert checkpoint(run)["step"] == steps + 80
    left, right = script.load_policy(run)(torch.tensor([[-1.0], [1.0]])).flatten()
    assert right - left >= 1
