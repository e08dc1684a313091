import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import report
from helpers import ALL, ROOT, each, python


@pytest.mark.slow
@pytest.mark.parametrize("page", ["own-environment", "run-folder", "using-a-run", "tracking"])
def test_the_examples_run(page):
    """In order, beside copies of the scripts. A Python block that opens with a file name is that file."""
    for script in ROOT.glob("*.py"):
        shutil.copy(script, ".")
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S)
    assert len(blocks) >= 2
    for language, code in blocks:
        if language == "bash":
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            subprocess.run(["bash", "-ec", code], check=True, env=os.environ | {"PATH": path})
        elif name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
        else:
            python("-c", code)


@each(ALL)
def test_the_flags_in_each_header_exist(script):
    names = {flag.replace("-", "_") for flag in re.findall(r"--(?:no-)?([a-z0-9-]+)", script.__doc__)}
    assert names and names <= set(vars(script.Args()))


def test_the_results_page_agrees_with_the_csv_files():
    assert report.PAGE.read_text("utf-8") == report.rendered_page()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
