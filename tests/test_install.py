"""What `make` does with each kind of Python. A script stands in for Python, and so for pip."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")

# `torches` lists the versions of torch that have a wheel for this Python.
PYTHON = """#!/bin/sh
case "$1 $2" in
  "-c "*) exec "{real}" -c "import sys, platform
sys.version_info, platform.python_version = (3, {minor}), lambda: '3.{minor}'
$2" ;;
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip") pins=$(echo "$@" | sed 's/.*--constraint \\([^ ]*\\).*/\\1/')
    [ -n "{torches}" ] || exit 1
    if grep -q torch== "$pins"; then echo "{torches}" | grep -q pinned || exit 1; kind=pinned
    else kind=newest; fi
    echo "3.{minor} $kind" >> installs ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    """Runs make in a fresh clone, and returns its status, its words and what it installed."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)

    def run(minor, torches):
        python, installs = write_python(tmp_path / "python", minor, torches), tmp_path / "installs"
        installs.write_text("")
        command = ["make", ".venv/installed-dev", f"PYTHON={python}"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr, installs.read_text().splitlines()

    return run


def write_python(path, minor, torches):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PYTHON.format(real=sys.executable, minor=minor, torches=torches))
    path.chmod(0o755)
    return path


@needs_make
@pytest.mark.parametrize(
    ("minor", "torches", "cause"),
    [(9, "old", "needs Python 3.11 or later"), (99, "", "no recent build for Python 3.99")],
)
def test_a_failure_names_its_cause_and_another_python_starts_afresh(minor, torches, cause, make):
    status, words, installed = make(minor, torches)
    assert status and cause in words and "PYTHON=python3.12" in words and not installed
    assert make(12, "pinned")[::2] == (0, ["3.12 pinned"] * 2)
    assert make(12, "pinned")[::2] == (0, [])


@needs_make
def test_where_the_pinned_torch_has_no_wheel_another_is_taken(make):
    status, words, installed = make(15, "newer")
    assert (status, installed) == (0, ["3.15 newest"] * 2) and "trying the newest" in words


@needs_make
@pytest.mark.parametrize(("minor", "used"), [(13, "3.13"), (9, "3.12")])
def test_a_users_own_environment_is_kept_unless_it_is_too_old(minor, used, make, tmp_path):
    write_python(tmp_path / ".venv" / "bin" / "python", minor, "pinned")
    assert make(12, "pinned")[::2] == (0, [f"{used} pinned"] * 2)


def test_the_requirements_admit_colabs_tensorboard():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ranges = {requirement.name: requirement.specifier for requirement in map(Requirement, listed)}
    assert "2.20.0" in ranges["tensorboard"] and "protobuf" not in ranges
