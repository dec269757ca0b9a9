import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

from torchonline.theory.convergence import _CurveSolver

os.environ["MPLBACKEND"] = "Agg"  # in the environment, so that subprocesses share it

# A background job inherits an ignored Ctrl-C, and would pass that on to its subprocesses.
signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["gpu"]  # `make cuda-check` and `make gpu-check` name that folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch and every test


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_pictures(monkeypatch):
    """Drawing would take most of the time of tests that log."""
    for module in ("training.store", "sweeps.store"):
        monkeypatch.setattr(f"torchonline.{module}.write_picture", lambda *_, **__: None)


@pytest.fixture
def without_error_estimate(monkeypatch):
    """Skips the theory's checks, which take half of its time, for tests of a curve's values alone.

    The values stay the same to the bit. Sampled curves keep their checks, which choose the number
    of points. It is not for a test of the estimate, or of whether a curve is given or refused.
    """
    checks = _CurveSolver._checks

    def only_if_sampled(self, found, count):
        return checks(self, found, count) if self.averaging.sampled_widths else [found]

    monkeypatch.setattr(_CurveSolver, "_checks", only_if_sampled)
