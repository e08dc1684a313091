"""Plants each classic mistake in a copy of a script, and shows that a test catches it: pytest -m mutation"""

import shutil
from pathlib import Path

import pytest
from helpers import ACTOR_CRITIC, OFF_POLICY, ROOT, a2c, a2c_discrete, a3c, finish, ppo, reinforce, sac, start, td3

COLLECT = "collect(envs, act, num_steps)"
EPISODES = "collect_episodes(envs, act, args.total_timesteps)"
ADVANTAGE = "standardize(batch.advantage / unit)"
EPOCHS = "            for _ in range(args.update_epochs):\n"


def stale(call):
    return f"vars(envs).setdefault('first_rollout', {call})"


# The mistake, the scripts, the right text, the wrong text, and the test that must fail.
MISTAKES = [
    (
        "1 bootstraps past a terminal state",
        ACTOR_CRITIC,
        "(1 - rollout.terminated) * next",
        "next",
        "termination_does_not",
    ),
    ("1 bootstraps past a terminal state", OFF_POLICY, "(1 - terminated) * next", "next", "termination_does_not"),
    ("2 no bootstrap at a time limit", ACTOR_CRITIC, "(1 - rollout.terminated)", "(1 - rollout.done)", "a_time_limit"),
    (
        "2 no bootstrap at a time limit",
        OFF_POLICY,
        "terminated, _ = envs.step",
        "_, terminated = envs.step",
        "a_time_limit",
    ),
    ("2 bootstraps from the reset", [a2c, sac], "(reward), last_obs", "(reward), self.obs", "a_time_limit"),
    (
        "3 advantage not detached",
        ACTOR_CRITIC,
        ADVANTAGE,
        "standardize(batch.target - agent.critic(batch.obs))",
        "does_not_train_the_critic",
    ),
    (
        "4 critic ignores its rate",
        ACTOR_CRITIC,
        ": args.critic_learning_rate",
        ": args.learning_rate",
        "own_learning_rate",
    ),
    ("5 no entropy bonus", ACTOR_CRITIC, " - args.ent_coef * entropy", "", "entropy_bonus"),
    ("5 entropy bonus reversed", ACTOR_CRITIC, "- args.ent_coef", "+ args.ent_coef", "entropy_bonus"),
    ("6 data used again", [a2c, ppo, a2c_discrete, a3c], COLLECT, stale(COLLECT), "one_rollout_only"),
    ("6 data used again", [reinforce], EPISODES, stale(EPISODES), "one_rollout_only"),
    ("7 advantages not normalised", ACTOR_CRITIC, ADVANTAGE, "batch.advantage / unit", "advantages_are_normalised"),
    ("8 no tanh Jacobian", [sac], "(log_normal - log_jacobian)", "log_normal", "matches_torch_distributions"),
    ("9 alpha reversed", [sac], "return -alpha * (log_prob", "return alpha * (log_prob", "alpha_rises"),
    ("10 max of the critics", [sac, td3], ".amin(dim=0)", ".amax(dim=0)", "smaller_target"),
    ("11 broadcast", OFF_POLICY, "(q - target)", "(q[..., None] - target)", "smaller_target"),
    ("11 broadcast", ACTOR_CRITIC, "(agent.critic(batch.obs) -", "(agent.critic(batch.obs)[:, None] -", "own_target"),
    ("12 ratio not 1", [ppo], EPOCHS, "            agent.actor.normalize.update(batch.obs)\n" + EPOCHS, "ratio_is_one"),
]
CASES = [
    pytest.param(script, *change, id=f"{name}: {script.ALGORITHM}")
    for name, scripts, *change in MISTAKES
    for script in scripts
]


def plant(script, right, wrong):
    source = Path(script.__file__).read_text(encoding="utf-8")
    assert source.count(right) == 1, f"{right!r} no longer applies to {script.ALGORITHM}"
    return source.replace(right, wrong)


def test_every_mistake_still_applies():
    for script, right, wrong, _ in (case.values for case in CASES):
        compile(plant(script, right, wrong), script.__file__, "exec")


@pytest.mark.mutation
@pytest.mark.parametrize(("script", "right", "wrong", "test"), CASES)
def test_the_mistake_is_caught(script, right, wrong, test):
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "runs", "docs", "__pycache__"))
    Path("copy", Path(script.__file__).relative_to(ROOT)).write_text(plant(script, right, wrong), encoding="utf-8")
    files = ["tests/test_maths.py", "tests/test_updates.py", "tests/test_behaviour.py"]
    others = " or ".join(other.ALGORITHM for other in [reinforce, *ACTOR_CRITIC, *OFF_POLICY] if other is not script)
    words = "-m", "pytest", "-n0", "-x", "--tb=line", "-k", f"{test} and not ({others})", *files
    result = finish(start(*words, cwd="copy", env={"PYTHONPATH": ""}))
    assert result.returncode == 1, result.stdout
    assert "assert" in result.stdout.lower(), f"it crashed, and so was not caught by a check:\n{result.stdout}"
