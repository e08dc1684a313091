"""Environments whose right answers are known. Each is registered as Name-v0 and as NameDiscrete-v0."""

import os
import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Toy(gym.Env):
    """One step from a state of ±1. Subclasses see the action as a number in [-1, 1]."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2, start=3) if discrete else spaces.Box(-1, 1, (1,))
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.first_state()
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        reward, terminated = self.play(2.0 * action - 7 if np.ndim(action) == 0 else float(action.flat[0]))
        return self.observe(), reward, terminated, False, {}

    def first_state(self):
        return self.np_random.choice([-1.0, 1.0])

    def observe(self):
        return np.array([self.state], np.float32)

    def play(self, action):
        return 1.0, True


class Constant(Toy):
    def first_state(self):
        return 0.0


class ByObservation(Toy):
    def play(self, action):
        return self.state, True


class Delayed(Toy):
    def first_state(self):
        return -1.0

    def play(self, action):
        last, self.state = self.state > 0, 1.0
        return float(last), last


class DelayedChoice(Delayed):
    """Pays on the second step for the action of the first."""

    def play(self, action):
        if self.state > 0:
            return self.state - 2, True
        self.state = 2 + action / 2
        return 0.0, False


class ByAction(Toy):
    def play(self, action):
        return action, True


class ByBoth(Toy):
    def play(self, action):
        return action * self.state, True


class TinyRewards(Toy):
    def play(self, action):
        return 1e-8 * action * self.state, True


class HugeRewards(Toy):
    def play(self, action):
        return 1e8 * action * self.state, True


class OddUnits(ByBoth):
    """The state in tiny units, beside noise in huge ones and two constants."""

    observation_space = spaces.Box(-np.inf, np.inf, (2, 2), np.float64)

    def observe(self):
        return np.array([[1e-7 * self.state, 1e7 * self.np_random.normal()], [0.0, 12345.678]])


class DictObs(ByBoth):
    observation_space = spaces.Dict(side=spaces.Discrete(2), more=spaces.Box(0, 1, (2, 3)))

    def observe(self):
        return {"side": int(self.state > 0), "more": np.ones((2, 3), np.float32)}


class DiscreteObs(ByBoth):
    observation_space = spaces.Discrete(2, start=5)

    def observe(self):
        return 5 + int(self.state > 0)


class Absorbing(Toy):
    """Every step leads to state 1, and only steps from there pay. Registered with a time limit of one step."""

    def play(self, action):
        reward, self.state = float(self.state > 0), 1.0
        return reward, False


class AbsorbingReused(Absorbing):
    def observe(self):
        array = vars(self).setdefault("array", np.zeros(1, np.float32))
        array[0] = self.state
        return array


class AbsorbingTerminal(AbsorbingReused):
    def play(self, action):
        return super().play(action)[0], True


class Endless(Toy):
    def play(self, action):
        return 1.0, False


class Lottery(Toy):
    """Five steps. No two observations are equal, and returns identify episodes."""

    def observe(self):
        return self.np_random.random(1, np.float32)

    def play(self, action):
        return np.array([self.np_random.random()]), self.steps % 5 == 0


class GlobalRandom(Toy):
    """Written carelessly: it draws from the global generators, and its observation is a list."""

    def __init__(self, discrete=False):
        super().__init__(discrete)
        self.bonus = np.random.random()

    def observe(self):
        return [self.state]

    def play(self, action):
        return action + self.bonus + random.random() + np.random.random() + torch.rand(1).item(), self.steps % 5 == 0


class Lopsided(Toy):
    def __init__(self, discrete=False):
        super().__init__()
        self.action_space = spaces.Box(np.array([[0.1, -300.0, 2]]), np.array([[0.3, 7.0, 2]]), dtype=np.float64)

    def play(self, action):
        return action, True


class Unbounded(Toy):
    def __init__(self, discrete=False):
        super().__init__()
        self.action_space = spaces.Box(-np.inf, np.inf, (1,))

    def play(self, action):
        return -((action - 2) ** 2), True


class HugeObs(Toy):
    observation_space = spaces.Box(0, 255, (84, 84, 4), np.uint8)


class NanObs(Toy):
    def observe(self):
        return np.array([np.nan if self.steps == 40 else self.state], np.float32)


class InfReward(Toy):
    def play(self, action):
        return np.inf if self.steps == 40 else 1.0, True


class Raises(Toy):
    def play(self, action):
        raise OSError("the valve is stuck")


class Dies(Toy):
    def play(self, action):
        os._exit(7)


for env in [value for value in list(globals().values()) if isinstance(value, type) and issubclass(value, Toy)]:
    limit = 1 if issubclass(env, Absorbing) else None
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=limit)
    gym.register(f"{env.__name__}Discrete-v0", env, max_episode_steps=limit, kwargs={"discrete": True})
gym.register("plant/Valve-v0", ByAction)
