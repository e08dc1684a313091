# /// script
# requires-python = ">=3.14"
# dependencies = [
#   "torch>=2.13", "gymnasium[mujoco]>=1.4", "mujoco>=4.2,<4.3", "numpy>=2.6", "tyro>=1.0.17",
#   "tensorboard>=2.22", "wandb>=0.32", "tqdm>=4.70", "imageio[ffmpeg]>=2.39",
# ]
# ///
"""Advantage Actor-Critic (A2C), for continuous actions.

REINFORCE waits for whole episodes. A2C learns a critic, V(s), which stands in for the rest of the episode and
says what return to expect. The actor then learns every few steps, from how much better than that it did.

The synchronous form of Mnih et al. 2016, https://arxiv.org/abs/1602.01783. Departures from the paper:
- Advantages are GAE (Schulman et al. 2015, https://arxiv.org/abs/1506.02438), and a time limit bootstraps.
- Observations and advantages are normalised, and values are learned in units of the typical return.
- Adam in place of RMSProp, no recurrent layer, and a spread that does not depend on the observation.
- Learning rates decay. The actor's is also scaled down for rollouts of fewer than 32 transitions.
- tanh, and not a clip, brings actions within their bounds. There is no entropy bonus unless you ask for one.

    python a2c_continuous.py --env-id HalfCheetah-v5 --total-timesteps 1e6

The paper's five-step returns: --num-steps 5 --gae-lambda 1
The classic, and unstable, one-step actor-critic, where δ trains both networks: --num-envs 1 --num-steps 1

Shapes: T steps, N environments, B batch, O observation size, A action size.
"""

import copy
import functools
import gc
import json
import logging
import math
import os
import random
import re
import shlex
import signal
import sqlite3
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, fields, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import gymnasium as gym
import imageio.v2 as imageio
import mujoco
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal
from torch.utils._pytree import tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass(frozen=True, kw_only=True)
class Args:
    env_id: str = "HalfCheetah-v5"  # a Gymnasium id; my_module:MyEnv-v0 imports my_module first
    total_timesteps: int = 1_000_000  # transitions to train for, over all environments
    gamma: float = 0.99  # the discount
    hidden_size: int = 64  # units in each of the two hidden layers
    learning_rate: float = 2e-3  # of the actor
    critic_learning_rate: float = 6e-3  # of the critic
    anneal_lr: bool = True  # decay the learning rates linearly, to zero
    num_envs: int = 16  # environments played side by side
    num_steps: int = 32  # steps in each of them for one rollout
    gae_lambda: float = 0.95  # from 0, which trusts the critic, to 1, which trusts the rewards
    vf_coef: float = 0.5  # the weight of the value loss
    ent_coef: float = 0.0  # the weight of the entropy bonus
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this; 0 turns that off

    seed: int = 1  # of every random choice
    exp_name: str = Path(__file__).stem  # goes into the name of the run folder
    log_dir: Path = Path("runs")  # where run folders go
    max_episode_steps: int | None = None  # time limit; None is the environment's own, or else 10000
    eval_frequency: int = 250_000  # steps between evaluations
    eval_episodes: int = 5  # episodes in each evaluation
    checkpoint_seconds: float = 300.0  # time between checkpoints
    device: str = "cpu"  # or cuda, cuda:1, ...
    threads: int = 1  # torch's CPU threads
    compile: bool = True  # use torch.compile
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    resume: Path | None = None  # continue this run, with its stored settings
    evaluate: Path | None = None  # play this run's policy, and do not train
    capture_video: bool = False  # with --evaluate, record the first episode

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)  # only for resuming, which must tell a given setting from a default
        return args


# ---- Networks ----


class Spaces(NamedTuple):
    obs_size: int  # O
    low: Tensor  # the lowest action; a whole number if actions are discrete
    high: Tensor  # the highest


class Normalizer(nn.Module):
    """Centres and scales by everything that `update` has seen. With d = x - mean, the scale is √(2/π) E[d²] / E|d|.

    For a Gaussian that is the standard deviation. For rare spikes, such as contact forces, it is nearer their
    height: dividing those by their standard deviation would let them drown out the other inputs.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(size))
        self.var = nn.Buffer(torch.ones(size))  # E[d²]
        self.deviation = nn.Buffer(torch.ones(size))  # E|d|

    def forward(self, x: Tensor) -> Tensor:
        floor = 1e-6 * self.mean.abs() + 1e-12  # a spread below this is rounding error
        scale = 0.8 * self.var / (self.deviation + 1e-24)  # 0, and not NaN, for an input that never changes
        return ((x - self.mean) / (scale + floor)).clamp(-10, 10)

    def update(self, batch: Tensor) -> None:
        var, mean = torch.var_mean(batch, dim=0, correction=0)
        share = len(batch) / self.count.add_(len(batch))
        self.var.lerp_(var + (1 - share) * (mean - self.mean) ** 2, share)  # within and between the two
        self.mean.lerp_(mean, share)
        self.deviation.lerp_((batch - self.mean).abs().mean(dim=0), share)


def tanh_mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    """A small `output_gain` makes the first policy nearly the same in every state."""
    layers = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Actor(nn.Module):
    """A Gaussian whose mean depends on the observation. Its spread is learned, and is the same in every state."""

    def __init__(self, spaces: Spaces, args: Args) -> None:
        super().__init__()
        self.normalize = Normalizer(spaces.obs_size)
        self.net = tanh_mlp(spaces.obs_size, args.hidden_size, spaces.low.numel(), output_gain=0.01)
        self.log_std = nn.Parameter(torch.full([spaces.low.numel()], -0.7))  # σ ≈ 0.5
        self.to_env = ActionSquash(spaces.low, spaces.high)

    def distribution(self, obs: Tensor) -> Distribution:
        output = self.net(self.normalize(obs))
        return Independent(Normal(output, self.log_std.exp(), validate_args=False), 1, validate_args=False)

    def act(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A sampled action, as drawn (to learn from) and as the environment takes it."""
        action = self.distribution(obs).rsample().detach()
        return action, self.to_env(action)

    def forward(self, obs: Tensor) -> Tensor:
        """The likeliest action, as the environment takes it."""
        return self.to_env(self.distribution(obs).mode)


class Critic(nn.Module):
    """V(s). The network's output is in units of the typical return, so rewards of any size train alike."""

    def __init__(self, normalize: Normalizer, spaces: Spaces, args: Args) -> None:
        super().__init__()
        self.normalize = normalize
        self.net = tanh_mlp(spaces.obs_size, args.hidden_size, 1, output_gain=1.0)
        self.unit = Magnitude()

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(self.normalize(obs)).squeeze(-1) * self.unit()


class Agent(nn.Module):
    """All that training changes, and so all that a checkpoint holds."""

    def __init__(self, spaces: Spaces, args: Args) -> None:
        super().__init__()
        self.actor = Actor(spaces, args)
        self.critic = Critic(self.actor.normalize, spaces, args)
        trust = min(1, args.num_envs * args.num_steps / 32) ** 0.5  # a few transitions give mostly noise
        rates = {self.actor: trust * args.learning_rate, self.critic: args.critic_learning_rate}
        self.optimizer = Adam(rates, args.max_grad_norm)


# ---- Experience ----


class Rollout(NamedTuple):
    obs: Tensor  # [T, N, O]
    action: Tensor  # [T, N, A]
    reward: Tensor  # [T, N]
    next_obs: Tensor  # [T, N, O], at an episode's end its last observation, and not the reset's
    terminated: Tensor  # [T, N], 1 where the task itself ended
    done: Tensor  # [T, N], 1 where it ended or reached its time limit


def collect(envs: Envs, act: Callable[[Tensor], tuple[Tensor, Tensor]], num_steps: int) -> Rollout:
    steps = []
    for _ in range(num_steps):
        obs = envs.obs
        action, env_action = act(obs)
        reward, next_obs, terminated, done = envs.step(env_action)  # resets those that are done
        steps.append((obs, action, reward, next_obs, terminated, done))
    return Rollout(*map(torch.stack, zip(*steps)))


class Batch(NamedTuple):
    obs: Tensor  # [B, O]
    action: Tensor  # [B, A]
    advantage: Tensor  # [B], how much better than expected the action turned out
    target: Tensor  # [B], what the critic should have said


# ---- Maths ----


def discounted_sum(terms: Tensor, discounts: Tensor) -> Tensor:
    """y[t] = terms[t] + discounts[t] · y[t+1], from the last step backwards. All [T, N]."""
    sums = list(terms)
    for t in reversed(range(len(sums) - 1)):
        sums[t] = sums[t] + discounts[t] * sums[t + 1]
    return torch.stack(sums)


def gae(rollout: Rollout, value: Tensor, next_value: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """A[t] = δ[t] + γλ A[t+1], with the TD error δ = r + γ V(s′) - V(s). All [T, N].

    Only termination stops the bootstrap: past a time limit, s′ still has a value. Either one stops the sum.
    """
    delta = rollout.reward + gamma * (1 - rollout.terminated) * next_value - value
    return discounted_sum(delta, gamma * gae_lambda * (1 - rollout.done))


def explained_variance(error: Tensor, target: Tensor) -> Tensor:
    """1 - Var(error) / Var(target): 1 for a perfect critic, 0 for a constant one. Both [B]."""
    spread = target.var(correction=0)
    return torch.where(spread > 0, 1 - error.var(correction=0) / spread, 0)


def standardize(x: Tensor) -> Tensor:
    """(x - mean) / std over [B]. A lone sample has no spread, and stays in the units it came in."""
    floor = 1e-5 * x.mean().abs() + 1e-12  # a spread below this is rounding error
    return (x - x.mean()) / (x.std() + floor) if len(x) > 1 else x


def policy_gradient_loss(log_prob: Tensor, weight: Tensor) -> Tensor:
    """-mean(weight · log π(a|s)): descending it makes actions with a positive weight likelier. Both [B]."""
    return -(weight * log_prob).mean()


# ---- Learning ----


@torch.no_grad()  # advantages and targets are constants: the actor's loss must not train the critic
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    value, next_value = agent.critic(rollout.obs), agent.critic(rollout.next_obs)
    advantage = gae(rollout, value, next_value, args.gamma, args.gae_lambda).flatten()
    obs, action, target = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1), advantage + value.flatten()
    agent.critic.unit.update(target)
    return Batch(obs, action, advantage, target)


def update(agent: Agent, batch: Batch, lr_scale: Tensor, args: Args) -> dict[str, Tensor]:
    policy, unit = agent.actor.distribution(batch.obs), agent.critic.unit()
    policy_loss = policy_gradient_loss(policy.log_prob(batch.action), standardize(batch.advantage / unit))
    error = (agent.critic(batch.obs) - batch.target) / unit
    value_loss = error.square().mean()
    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    grad_norm = agent.optimizer.minimize(loss, lr_scale)  # backward, clip and step
    return detached(
        policy_loss=policy_loss,
        value_loss=value_loss,
        entropy=entropy,
        grad_norm=grad_norm,
        explained_variance=explained_variance(batch.advantage, batch.target),  # the advantage is target - V
    )


def train(args: Args) -> Path:
    args = prepare(args)
    envs = Envs(args, args.num_envs)
    agent = Agent(envs.spaces, args).to(args.device)
    with open_run(args, envs, agent) as run:
        act, learn = compiled(agent.actor.act, args), compiled(update, args)
        while num_steps := min(args.num_steps, (args.total_timesteps - envs.steps) // args.num_envs):  # to the budget
            lr_scale = torch.tensor(1 - envs.steps / args.total_timesteps if args.anneal_lr else 1.0)
            batch = make_batch(agent, collect(envs, act, num_steps), args)
            losses = learn(agent, batch, lr_scale, args)
            agent.actor.normalize.update(batch.obs)  # only now, so that acting and learning saw one policy
            run.record(losses)
    return run.folder


# ============================================================================================================
# That was the whole algorithm. Below: its small parts, then environments, logs, checkpoints and evaluation.
# ============================================================================================================

ALGORITHM = "a2c_continuous"
ACTIONS = ("bounded continuous", "unbounded continuous")  # the kinds that it can take
FORMAT = 1  # of policy.pt and checkpoint.pt
MAX_OBS_SIZE = 10_000
RANGES = {"seed": (0, 2**32 - 1), "learning_starts": (0, 1e12), "target_entropy": (-1e12, 1e12)}
RANGES |= dict.fromkeys(["gamma", "gae_lambda", "tau", "recent_share"], (0, 1))
FREE_ON_RESUME = {"total_timesteps", "eval_frequency", "eval_episodes", "checkpoint_seconds", "device",
                  "threads", "compile", "track", "wandb_project_name", "wandb_entity"}  # fmt: skip


class ActionSquash(nn.Module):
    """Squashes any number into the environment's bounds with tanh. A dimension that lacks a bound is only clipped.

    To the learner this is part of the environment, so log-probabilities need no correction for it.
    """

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.low, self.high = nn.Buffer(low), nn.Buffer(high)

    def forward(self, action: Tensor) -> Tensor:
        action, radius = action.reshape(-1, *self.low.shape), (self.high - self.low) / 2
        squashed = (self.high + self.low) / 2 + radius * action.tanh()
        return torch.where(radius.isfinite(), squashed, action).clamp(self.low, self.high)


class Magnitude(nn.Module):
    """The typical size of what `update` has seen: its root mean square, or a tenth of its peak if that is more."""

    def __init__(self) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean_square, self.peak = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(0.0))

    def forward(self) -> Tensor:
        return self.mean_square.sqrt().maximum(self.peak / 10) + 1e-12  # so a rare reward is not blown up

    def update(self, batch: Tensor) -> None:
        self.mean_square.lerp_(batch.square().mean(), len(batch) / self.count.add_(len(batch)))
        self.peak.copy_(self.peak.maximum(batch.abs().max()))


class Adam(nn.Module):
    """Adam (Kingma and Ba 2014) on all weights as one vector. Unlike torch's, it compiles with its loss."""

    def __init__(self, learning_rates: dict[nn.Module, float], max_grad_norm: float = 0.0) -> None:
        super().__init__()
        self.weights = [(weight, rate) for net, rate in learning_rates.items() for weight in net.parameters()]
        self.sizes, self.max_grad_norm = [weight.numel() for weight, _ in self.weights], max_grad_norm
        self.mean = nn.Buffer(torch.zeros(sum(self.sizes)))
        self.square = nn.Buffer(torch.zeros(sum(self.sizes)))
        self.mean_mass, self.square_mass = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(0.0))  # 1 - β^t

    @torch.no_grad()
    def minimize(self, loss: Tensor, lr_scale: Tensor) -> Tensor:
        """The usual zero_grad, backward, clip and step. Returns the gradient's norm before clipping."""
        grad = torch.cat([part.flatten() for part in torch.autograd.grad(loss, [w for w, _ in self.weights])])
        norm, one = grad.norm(), grad.new_ones(())
        if self.max_grad_norm:
            grad = grad * (self.max_grad_norm / norm).clamp(max=1)
        mean = self.mean.lerp_(grad, 0.1) / self.mean_mass.lerp_(one, 0.1)  # β₁ = 0.9
        square = self.square.lerp_(grad**2, 0.001) / self.square_mass.lerp_(one, 0.001)  # β₂ = 0.999
        step = lr_scale * mean / (square.sqrt() + 1e-8)
        for (weight, rate), part in zip(self.weights, step.split(self.sizes)):
            weight.sub_(part.view_as(weight), alpha=rate)
        return norm


class RunError(Exception):
    """A fault that one message explains."""


@contextmanager
def explained(problem: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(f"{problem}: {cause}".splitlines()[0]) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole, or not at all."""
    partial = path.with_suffix(".partial")
    with explained(f"cannot write {path}", OSError, RuntimeError), ExitStack() as cleanup:
        with partial.open("wb") as file:
            cleanup.callback(partial.unlink, missing_ok=True)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def load(run: Path | str, name: str) -> dict[str, Any]:
    path = Path(run, name).expanduser()
    with explained(f"{path} is missing or damaged", Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load does not look at the checksums
            raise ValueError("wrong checksum")
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        stored_format, algorithm = stored["format"], stored["algorithm"]
    if stored_format > FORMAT:
        raise RunError(f"{path} has format {stored_format}, newer than this script's {FORMAT}")
    if algorithm != ALGORITHM:
        raise RunError(f"{run} is a run of {algorithm}, not of {ALGORITHM}")
    return stored


def load_policy(run: Path | str) -> nn.Module:
    """The run's policy: float32 observations [B, O], raw and flattened, to the environment's actions."""
    stored = load(run, "policy.pt")
    with torch.random.fork_rng(devices=[]):  # initialising the weights must not move the caller's generator
        actor = Actor(Spaces(*stored["spaces"]), Args(**stored["args"]))
    actor.load_state_dict(stored["actor"])
    return actor.eval().requires_grad_(False)


def stored_run(args: Args) -> dict[str, Any]:
    stored = load(args.resume, "checkpoint.pt") if args.resume else load(args.evaluate or "", "policy.pt")
    stored["args"]["log_dir"] = Path(stored["args"]["log_dir"])
    return stored


def checked(args: Args) -> Args:
    """The settings to go by: valid, in plain types, and merged with those of a stored run."""
    settings: dict[str, Any] = asdict(args) | {"log_dir": Path(args.log_dir)}
    if (args.resume and args.evaluate) or (args.capture_video and not args.evaluate):
        raise RunError("--capture-video needs --evaluate, and --evaluate cannot go with --resume")
    if args.resume or args.evaluate:
        free = FREE_ON_RESUME | ({"seed", "max_episode_steps"} if args.evaluate else set())
        for name, value in stored_run(args)["args"].items():
            if name not in vars(args)["given"]:
                settings[name] = value
            elif settings[name] != value and (
                name not in free or (name == "total_timesteps" and settings[name] < value)
            ):
                raise RunError(f"--{name.replace('_', '-')} cannot change from {value} to {settings[name]}")
    for field in fields(args):
        value, whole = settings[field.name], field.type in (int, int | None)
        if value is not None and (whole or field.type in (float, float | None)):
            low, high = RANGES.get(field.name, (int(whole), 1e12))
            if not low <= value <= high or (whole and value != int(value)):
                flag, kind = field.name.replace("_", "-"), "whole number" if whole else "number"
                raise RunError(f"--{flag} must be a {kind} from {low:g} to {high:.10g}, not {value:.10g}")
            settings[field.name] = int(value) if whole else float(value)
    if settings["total_timesteps"] < settings.get("num_envs", 1):
        raise RunError("--total-timesteps must be at least --num-envs")
    return Args(**settings)


def seed_globals(seed: int) -> None:
    """Torch's CPU generator, and the others that an environment might draw from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def prepare(args: Args) -> Args:
    args = checked(args)
    with explained(f"cannot use --device {args.device}", Exception):
        torch.zeros(1, device="cpu" if args.evaluate else args.device).item()
    seed_globals(args.seed)
    torch.set_num_threads(args.threads)
    if args.resume or args.evaluate:
        with make_env(args) as env:
            spaces: Any = spaces_of(env)
            if not all(map(np.array_equal, spaces, stored_run(args)["spaces"], strict=True)):
                raise RunError(f"{args.env_id}'s observation size or action space has changed since this run")
    if args.compile and not args.evaluate:
        torch.compiler.reset()  # forgets the graphs of earlier runs in this process
    return args


def make_env(args: Args, **options: Any) -> gym.Env:
    module = args.env_id.rpartition(":")[0]
    if module and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    # Left alone, MuJoCo writes a log file, and warns of an attribute in Gymnasium's own models.
    mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print("MuJoCo:", text, file=sys.stderr))
    # Its profiler takes up to a fifth of a step. The only switch clears every callback, so the user must have none.
    if not any(getattr(mujoco, name)() for name in dir(mujoco) if name.startswith("get_mjcb_")):
        mujoco.mj_resetCallbacks()
    with explained(f"cannot make {args.env_id}", ImportError, ValueError):
        if module and not find_spec(module):
            raise ImportError(f"No module named {module!r}")
    # An import that fails within the user's own code keeps its traceback.
    with explained(f"cannot make {args.env_id}", gym.error.Error, *([] if module else [ImportError])):
        env = gym.make(args.env_id, args.max_episode_steps, disable_env_checker=True, **options)
    if not (env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, 10_000)
    if not env.observation_space.is_np_flattenable or gym.spaces.flatdim(env.observation_space) > MAX_OBS_SIZE:
        raise RunError(f"{args.env_id}'s observations do not flatten to {MAX_OBS_SIZE:,} numbers or fewer")
    flat = isinstance(env.observation_space, gym.spaces.Box) and len(env.observation_space.shape) == 1
    return env if flat else gym.wrappers.FlattenObservation(env)


def spaces_of(env: gym.Env) -> Spaces:
    space, kind = env.action_space, "other"
    if isinstance(space, gym.spaces.Discrete):
        kind, low, high = "discrete", torch.tensor(int(space.start)), torch.tensor(int(space.start + space.n - 1))
    elif isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f":
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        kind = "bounded continuous" if (high - low).isfinite().all() else "unbounded continuous"
    if kind not in ACTIONS:
        raise RunError(f"{ALGORITHM} takes {' or '.join(ACTIONS)} actions, not {kind} ones like {space}")
    return Spaces(gym.spaces.flatdim(env.observation_space), low, high)


def detached(**losses: Tensor) -> dict[str, Tensor]:
    return {name: loss.detach() for name, loss in losses.items()}


def require_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise RunError(f"{name} is NaN or infinite at step {step}")


class Envs:
    """Copies of the environment, stepped in a plain loop. Each starts afresh as soon as its episode ends."""

    def __init__(self, args: Args, count: int, **options: Any) -> None:
        self.envs = [make_env(args, **options) for _ in range(count)]
        self.spaces, self.device = spaces_of(self.envs[0]), torch.device(args.device)
        self.steps = 0  # transitions so far, over all copies
        self.episodes: list[tuple[int, float, int]] = []  # (step, return, length) of those not yet logged

    def reset(self) -> None:
        """Seeds come from torch's generator, so neither adjacent seeds nor resumed runs repeat episodes."""
        global_seed, *seeds = torch.randint(2**32, [1 + len(self.envs)]).tolist()
        seed_globals(global_seed)
        self.returns, self.lengths = [0.0] * len(seeds), [0] * len(seeds)
        self.observe(np.array([env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds)], np.float32))

    def observe(self, obs: np.ndarray) -> None:
        require_finite("an observation", abs(obs).max(), self.steps)
        self.latest, self.obs = obs, self.tensor(obs)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def step(self, actions: Tensor, only: list[int] | None = None) -> tuple[Tensor, ...]:
        """Steps every copy, or `only` some. Returns reward, next_obs, terminated and done, each [N, ...]."""
        next_obs, ended = self.latest.copy(), []
        reward, terminated, done = np.zeros((3, len(self.envs)), np.float32)
        env_actions = actions.numpy(force=True)
        for i in range(len(self.envs)) if only is None else only:
            next_obs[i], raw_reward, terminated[i], truncated, _ = self.envs[i].step(env_actions[i])
            reward[i] = raw_reward = np.asarray(raw_reward).item()  # some environments give an array of one
            self.steps += 1
            self.returns[i] += raw_reward
            self.lengths[i] += 1
            require_finite("a reward", raw_reward, self.steps)
            if terminated[i] or truncated:
                self.episodes.append((self.steps, self.returns[i], self.lengths[i]))
                done[i], self.returns[i], self.lengths[i] = 1, 0.0, 0
                ended.append(i)
        self.observe(next_obs)
        last_obs = self.obs
        if ended:
            fresh = next_obs.copy()
            fresh[ended] = [self.envs[i].reset()[0] for i in ended]
            self.observe(fresh)
        return self.tensor(reward), last_obs, self.tensor(terminated), self.tensor(done)


def evaluate(policy: nn.Module, args: Args, video: Path | None = None) -> np.ndarray:
    """The returns of `policy`. Each evaluation of a run starts from the same states."""
    with ExitStack() as stack, torch.inference_mode(), torch.random.fork_rng(devices=[]):
        stack.callback(random.setstate, random.getstate())  # training goes on as if this had not happened
        stack.callback(np.random.set_state, np.random.get_state())
        seed_globals(args.seed)
        with explained("cannot record", TypeError) if video else nullcontext():  # it may take no render_mode
            envs = Envs(replace(args, device="cpu"), 1, **({"render_mode": "rgb_array"} if video else {}))
        env, writer = stack.enter_context(envs.envs[0]), None
        for episode in range(args.eval_episodes):
            envs.reset()
            while len(envs.episodes) == episode:
                if video and episode == 0:
                    with explained("cannot record (with no display, set MUJOCO_GL=osmesa)", Exception):
                        frame, fps = np.asarray(env.render()), env.metadata.get("render_fps", 30)
                        writer = writer or stack.enter_context(imageio.get_writer(video, fps=fps, macro_block_size=2))
                        writer.append_data(frame)
                with explained("in an evaluation", RunError):
                    envs.step(policy(envs.obs))
    return np.array([total for _, total, _ in envs.episodes])


write_once = functools.cache(tqdm.write)


def compiled(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """`function` as one graph, for the shapes of its first call. Other shapes run uncompiled."""
    # Small graphs run faster when C++ or a CUDA graph calls their kernels, and torch draws their random numbers.
    on_cpu = args.device == "cpu"
    options: dict[str, Any] = {"cpp_wrapper" if on_cpu else "triton.cudagraphs": True, "fallback_random": True}
    options["cpp.use_decompose_tanh"] = True  # by way of exp, which is faster
    options |= {"size_asserts": False, "cpp.vec_isa_ok": True}  # skips checks of torch's own work
    call: Callable[..., Any]

    def first_call(*inputs: Any) -> Any:
        nonlocal call
        call = torch._dynamo.run(function)  # uses the graph where it fits, and never compiles another
        for name in ("torch.utils.cpp_extension", "torch._inductor.scheduler"):  # noisy without a GPU or a compiler
            logging.getLogger(name).disabled = True
        try:
            with torch._dynamo.config.patch(trace_autograd_ops=True):  # takes in the backward pass too
                return torch.compile(function, fullgraph=True, dynamic=False, options=options)(*inputs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            write_once(f"Training uncompiled, which is slower: {error.inner_exception}".splitlines()[0], sys.stderr)
            return function(*inputs)
        finally:
            gc.freeze()  # or each full collection would walk the compiler's million objects

    call = first_call if args.compile else function
    # A CUDA graph writes over its last outputs, so they are copied.
    return lambda *inputs: call(*inputs) if on_cpu else tree_map(torch.clone, call(*inputs))


class Run(ExitStack):
    """The run folder and all that goes into it. Leaving the `with` block closes what it opened."""

    def __init__(self, args: Args, envs: Envs, agent: Agent) -> None:
        super().__init__()
        if args.evaluate:
            raise RunError("`train` does not evaluate: call evaluate(load_policy(args.evaluate), prepare(args))")
        self.args, self.envs, self.agent, self.id = args, envs, agent, uuid.uuid4().hex
        self.settings = json.loads(json.dumps(asdict(args), default=str))
        del self.settings["resume"], self.settings["evaluate"], self.settings["capture_video"]
        self.signal, self.last_return = 0, "-"

    def claim(self, folder: Path) -> None:
        self.folder = folder
        with explained(f"cannot lock {folder} (is it still training?)", sqlite3.Error):
            lock = self.enter_context(closing(sqlite3.connect(folder / "lock", timeout=0)))
            lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")  # on any system, a kill releases it

    def start(self) -> None:
        args, envs = self.args, self.envs
        for env in envs.envs:
            self.enter_context(env)
        if args.resume:
            self.claim(Path(args.resume).expanduser())
            stored = load(args.resume, "checkpoint.pt")
            self.agent.load_state_dict(stored["agent"])
            self.id, envs.steps = stored["id"], stored["step"]
            torch.set_rng_state(stored["rng"])
        torch.manual_seed(torch.randint(2**32, []))  # so that the CPU generator's state fixes every device's
        envs.reset()
        if not args.resume:
            self.claim(new_folder(args))
        self.first_step = self.last_step = envs.steps
        self.started = self.printed = time.perf_counter()

    def open_logs(self) -> None:
        args, folder = self.args, self.folder
        config = {"algorithm": ALGORITHM, "args": self.settings, "action_size": self.envs.spaces.low.numel()}
        config["versions"] = {name: version(name) for name in ("torch", "gymnasium", "mujoco", "numpy")}
        with replacing(folder / "config.json") as file:
            file.write(json.dumps(config, indent=2).encode())
        while any(folder.glob(f"*tfevents.{int(time.time())}.*")):  # TensorBoard orders files by this second
            time.sleep(0.05)
        # The purge hides whatever a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(folder.resolve(), purge_step=self.first_step + 1, flush_secs=10)
        self.callback(explained(f"cannot write to {folder}", OSError)(self.writer.close))
        if args.track:
            import wandb

            with explained("cannot start wandb", wandb.Error):  # in a sweep, the wandb run is open already
                place = args.wandb_entity, args.wandb_project_name, folder
                self.tracker = wandb.run or self.enter_context(wandb.init(*place, self.id, folder.name, resume="allow"))
            self.tracker.config.update(self.settings, allow_val_change=True)
            self.tracker.define_metric("*", step_metric="global_step")
        self.checkpoint()  # from here on, the run can be resumed
        with suppress(ValueError):  # only the main thread can catch signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self.callback(signal.signal, number, signal.signal(number, self.on_signal))
        print(f"{folder}: device {args.device}, threads {args.threads}, compile {args.compile}", flush=True)
        self.bar = self.enter_context(tqdm(total=args.total_timesteps, initial=self.first_step, disable=None))

    def on_signal(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def log(self, step: int, scalars: dict[str, float]) -> None:
        with explained(f"cannot write to {self.folder}", OSError):
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, step)
        if self.args.track:
            self.tracker.log(scalars | {"global_step": step})

    def evaluate(self) -> np.ndarray:
        returns = evaluate(copy.deepcopy(self.agent.actor).cpu().eval(), self.args)
        self.log(self.envs.steps, {"eval/episodic_return": returns.mean()})
        return returns

    def checkpoint(self) -> None:
        with explained(f"cannot write to {self.folder}", OSError):
            self.writer.flush()
        header = {"format": FORMAT, "algorithm": ALGORITHM, "args": self.settings, "step": self.envs.steps}
        policy = {"actor": self.agent.actor.state_dict()}
        everything = {"id": self.id, "agent": self.agent.state_dict(), "rng": torch.get_rng_state()}
        for name, contents in ("policy.pt", policy), ("checkpoint.pt", everything):
            with replacing(self.folder / name) as file:
                torch.save({**header, "spaces": tuple(self.envs.spaces), **contents}, file)
        self.saved = time.perf_counter()

    def record(self, losses: dict[str, Tensor]) -> None:
        """Call after each update. Logs, saves, stops and evaluates when each is due."""
        args, step, now = self.args, self.envs.steps, time.perf_counter()
        previous, self.last_step, left = self.last_step, step, args.total_timesteps - step
        scalars = {f"losses/{name}": loss.item() for name, loss in losses.items()}
        for tag, value in scalars.items():
            require_finite(tag, value, step)
        for end, total, length in self.envs.episodes:
            self.log(end, {"charts/episodic_return": total, "charts/episodic_length": length})
            self.last_return = f"{total:.5g}"
        self.envs.episodes.clear()
        if step // 1000 > previous // 1000 or left < len(self.envs.envs):
            speed = (step - self.first_step) / (now - self.started)
            self.log(step, scalars | {"charts/SPS": speed})
            self.bar.set_postfix_str(f"return {self.last_return}", refresh=False)
            self.bar.update(step - self.bar.n)
            if self.bar.disable and now > self.printed + 10:  # no terminal
                self.printed, eta = now, tqdm.format_interval(left / speed)
                print(f"step {step:,}, return {self.last_return}, {speed:,.0f} steps/s, {eta} left", flush=True)
        if (stop := self.signal) or now > self.saved + args.checkpoint_seconds:
            self.checkpoint()
        if stop:
            tqdm.write(f"Stopped at step {step:,}. Continue: {command('--resume', self.folder)}", sys.stderr)
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)
        if step // args.eval_frequency > previous // args.eval_frequency and left >= len(self.envs.envs):
            self.evaluate()


@contextmanager
def open_run(args: Args, envs: Envs, agent: Agent) -> Iterator[Run]:
    """Starts or resumes a run. If the block ends well, saves and evaluates the result."""
    with Run(args, envs, agent) as run:
        run.callback(gc.unfreeze)  # see `compiled`
        run.start()
        run.open_logs()
        yield run
        run.bar.close()
        run.checkpoint()
        print(f"{summary(run.evaluate())}\nRun: {run.folder}\nNext: {command('--evaluate', run.folder)}")


def new_folder(args: Args) -> Path:
    name, stamp = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}"), int(time.time())
    with explained(f"cannot write to {args.log_dir}", OSError):
        args.log_dir.expanduser().mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):  # another run began in the same second
                (folder := args.log_dir.expanduser() / f"{name}__{stamp}").mkdir()
                return folder
            stamp += 1


def summary(returns: np.ndarray) -> str:
    return f"Return: {returns.mean():.5g} +/- {returns.std():.3g} (mean and std of {len(returns)} episodes)"


def command(flag: str, run: Path) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["python", min(__file__, os.path.relpath(__file__), key=len), flag, str(run)])


def main() -> None:
    registry = tyro.constructors.ConstructorRegistry()  # reads 1e6 as a whole number; `checked` refuses 1.5
    number = tyro.constructors.PrimitiveConstructorSpec(
        1, "INT", lambda words: float(words[0]), lambda x: isinstance(x, int), lambda x: [str(x)])  # fmt: skip
    registry.primitive_rule(lambda info: number if info.type is int else None)
    try:
        args = tyro.cli(Args, description=(__doc__ or "").split("\n")[0], registry=registry)
        if args.resume or args.evaluate:  # again, over the stored settings, to see which flags differ from them
            args = tyro.cli(Args, default=Args(**stored_run(args)["args"]), registry=registry)
        if args.evaluate:
            video = args.evaluate.expanduser() / "video.mp4" if args.capture_video else None
            print(summary(evaluate(load_policy(args.evaluate), prepare(args), video)))
            if video:
                print(f"Video: {video}")
        else:
            train(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
