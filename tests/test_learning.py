"""Real tasks, at the default settings, compiled."""

import pytest
from helpers import a2c, a2c_discrete, a3c, ppo, reinforce, sac, scalars, td3


def case(script, env_id, steps, floor, *marks):
    return pytest.param(script, env_id, steps, floor, id=f"{script.ALGORITHM}-{env_id}", marks=marks)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("script", "env_id", "steps", "floor"),
    [
        case(sac, "Pendulum-v1", 12_000, -400),  # random play scores about -1,200
        case(ppo, "InvertedPendulum-v5", 60_000, 500),  # and about 6 here
        case(sac, "HalfCheetah-v5", 40_000, 1_500, slow),
        case(td3, "HalfCheetah-v5", 40_000, 1_000, slow),
        case(ppo, "HalfCheetah-v5", 400_000, 1_000, slow),
        case(a2c, "InvertedPendulum-v5", 200_000, 500, slow),
        case(a3c, "InvertedPendulum-v5", 300_000, 500, slow),
        case(a2c_discrete, "CartPole-v1", 200_000, 400, slow),
        case(reinforce, "CartPole-v1", 200_000, 400, slow),
    ],
)
def test_it_learns(script, env_id, steps, floor):
    run = script.train(script.Args(env_id=env_id, total_timesteps=steps))
    assert scalars(run, "eval/episodic_return")[-1][1] > floor


@slow
def test_the_one_step_actor_critic_learns_to_balance():
    run = a2c.train(a2c.Args(env_id="InvertedPendulum-v5", total_timesteps=60_000, num_envs=1, num_steps=1))
    # The best episode, since it often forgets again (see docs/ladder.md). Untrained episodes stay under 100.
    assert max(value for _, value in scalars(run, "charts/episodic_return")) > 300
