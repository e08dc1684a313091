"""Measures the variance of returns, and of policy gradients with and without a critic, for a stored PPO run.

python benchmarks/variance.py RUN --output variance.png
"""

import sys
from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1]))
import ppo_continuous as ppo


def gradient_variance(agent: ppo.Agent, rollout: ppo.Rollout, weight: Tensor) -> float:
    """The summed variance of the gradient's components, from one episode to the next. `weight` is [T, N]."""
    gradients = []
    for episode in range(weight.shape[1]):
        log_prob = agent.actor.distribution(rollout.obs[:, episode]).log_prob(rollout.action[:, episode])
        parts = torch.autograd.grad((weight[:, episode] * log_prob).mean(), list(agent.actor.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(gradients).var(dim=0).sum().item()


def main(run: Path, /, output: Path = Path("variance.png"), episodes: int = 200) -> None:
    args = ppo.prepare(ppo.Args(resume=run, compile=False))
    envs = ppo.Envs(args, episodes)
    agent = ppo.Agent(envs.spaces, args)
    agent.load_state_dict(ppo.load(run, "checkpoint.pt")["agent"])
    envs.reset()
    rollout = ppo.collect(envs, agent.actor.act, 1000)
    if rollout.done[:-1].any() or not rollout.done[-1].all():
        sys.exit("error: this needs a task whose episodes all last 1,000 steps, such as HalfCheetah")

    with torch.no_grad():
        value, next_value = agent.critic(rollout.obs), agent.critic(rollout.next_obs)
    returns = ppo.discounted_sum(rollout.reward, torch.full_like(value, args.gamma))
    weights = {"return": returns, "return - its mean": returns - returns.mean()}
    for gae_lambda in (1, 0.95, 0.9, 0.5, 0):
        weights[f"critic, λ = {gae_lambda}"] = ppo.gae(rollout, value, next_value, args.gamma, gae_lambda)
    variances = {name: gradient_variance(agent, rollout, weight) for name, weight in weights.items()}
    by_length = rollout.reward.cumsum(dim=0).var(dim=1)

    for length in (10, 100, 1000):
        print(f"variance of the return over {length} steps: {by_length[length - 1]:.4g}")
    for name, variance in variances.items():
        print(f"variance of the gradient with {name}: {variance:.4g}")
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.loglog(range(1, 1001), by_length)
    left.set(xlabel="Episode length", ylabel="Variance of the return")
    right.barh(list(variances)[::-1], list(variances.values())[::-1], log=True)
    right.set(xlabel="Variance of one episode's gradient")
    figure.savefig(output, dpi=120)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
