"""The package works away from the checkout. Dependencies come from the environment that runs the tests."""

import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ALL, ROOT, checkpoint, python, small_flags


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_scripts_train(source, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    project = shutil.copytree(ROOT, tmp_path / "project", ignore=ignored)
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir=wheels", project)
        (requirement,) = Path("wheels").glob("onefile_rl-*.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
            subprocess.run(["git", *words], cwd=project, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target=site", requirement)
    shutil.rmtree(project)
    shutil.copy(ROOT / "tests/toy_envs.py", ".")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    for script in ALL:
        module = ".".join(Path(script.__file__).relative_to(ROOT).with_suffix("").parts)
        output = python("-m", module, *small_flags(script), env=env).stdout
        assert "Next: python site/" in output
    assert [checkpoint(run)["step"] for run in Path("runs").iterdir()] == [200] * len(ALL)
    python("-m", "plot_compare", env=env)
    assert Path("comparison.png").exists()
