"""How `make gpu-check` ends on a machine that has a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# It pretends a card and its speeds, and puts tests that do nothing in the place of the real ones.
PLUGIN = """
import pytest, torch
from experiments.benchmarks import gpu_speed

torch.cuda.is_available, torch.cuda.get_device_name = lambda: True, lambda: "A card"
gpu_speed.table = lambda: ["examples a second", "| 1e6 |"]

def pytest_collection_modifyitems(items):
    for item in items:
        item.runtest = lambda: None
    if {skips}:
        items[0].add_marker(pytest.mark.skip)
"""


@pytest.mark.parametrize(
    ("skips", "ending"),
    [
        (False, "tests:    passed: 2 passed\nspeeds:   examples a second\n| 1e6 |\n"),
        (True, "tests:    FAILED: 1 skipped, 1 passed\nspeeds:   not measured\n"),
    ],
    ids=["all pass", "one is skipped"],
)
def test_it_ends_with_a_report_and_fails_if_a_test_is_skipped(skips, ending, tmp_path):
    (tmp_path / "pretending.py").write_text(PLUGIN.format(skips=skips))
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pretending", __file__],
        cwd=root, env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    assert done.returncode == skips and done.stdout.endswith(ending), done.stdout + done.stderr
    assert "card:     A card" in done.stdout
