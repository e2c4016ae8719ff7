"""Installs Lanewise as users would. It is slow, so only ``make test-install`` runs it."""

import os
import subprocess
import sys

import pytest

from tests.test_manual import ROOT, code_in


def wheel(folder):
    subprocess.check_call([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT])
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_example_runs(source, tmp_path):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=outside, text=True)

    run(sys.executable, "-m", "venv", "venv")
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "torch==2.13.0", source(tmp_path))
    script = code_in(ROOT / "README.md") + "print(lw.__file__)\n"
    strict = "import warnings, lanewise; warnings.simplefilter('error', lanewise.FallbackWarning)\n"
    (tmp_path / "readme.py").write_text(strict + script)
    assert run(python, "readme.py").startswith(str(tmp_path / "venv"))
