"""A sweep gives the same numbers wherever its points run."""

import io
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from sweep_cases import SHORT, AtEachPoint, alone, assert_same, bare, build, scalars

import torchonline as to
from torchonline._support import messages
from torchonline._support.reproducibility import GLOBAL_GENERATORS
from torchonline.sweeps import job, turns


class Serial(Executor):
    def submit(self, function, /, *args):
        future = Future()
        future.set_result(function(*args))
        return future


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def forked():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        yield pool


def test_same_numbers_serially_and_in_threads(threads):
    lock = threading.Lock()  # it cannot be pickled, and need not be

    def make(eta, backend):
        with lock:
            return build(eta, backend=backend)

    grid = {"eta": [0.1, 0.2, 0.4], "backend": ["compiled", "torch"]}
    serial = to.sweep(make, grid, executor=Serial(), **SHORT)
    with ThreadPoolExecutor(6) as pool:
        assert_same(to.sweep(make, grid, executor=pool, **SHORT), serial)
    for count in (1, 4):
        threads(count)
        assert_same(to.sweep(make, grid, **SHORT), serial)
        assert torch.get_num_threads() == count


def test_same_numbers_from_a_script_in_processes_and_on_dask_with_a_worker_killed(tmp_path):
    names = ["default", "fork", "forkserver", "dask"]
    script = Path(__file__).parents[1] / "sweep_script.py"
    subprocess.run([sys.executable, script, tmp_path, *names], check=True, timeout=600)
    assert (tmp_path / "killed").exists()
    local, *others = (to.load(tmp_path / "logs" / name) for name in names)
    assert (local.failure == "").all() and local.settings[0]["dtype"] == "torch.float64"
    run = Path("eta=0.4,rule=Perceptron", "simulation")
    for other in others:
        assert_same(other, local)
        np.testing.assert_equal(scalars(other.log_dir / run), scalars(local.log_dir / run))


@pytest.mark.parametrize(("points", "shares"), [(1, [4]), (3, [1, 1, 2]), (6, [1] * 6)])
def test_the_threads_are_shared_out_among_the_points(points, shares, threads, monkeypatch):
    used, workers, controlled = [], set(), job.controlled
    together = threading.Barrier(min(points, 4), timeout=60)

    @contextmanager
    def watched(trainer, config, control):
        if threading.get_ident() not in workers:
            workers.add(threading.get_ident())
            together.wait()
        with controlled(trainer, config, control):
            yield
        used.append(trainer._last_run.engine.start.threads)

    monkeypatch.setattr(job, "controlled", watched)
    threads(4)
    to.sweep(bare, {"eta": range(1, points + 1)}, **SHORT)
    assert sorted(used) == shares and len(workers) == min(points, 4)


def test_short_points_take_turns_and_longer_ones_train_together(threads, monkeypatch):
    events, work = [], job.PointJob.work

    def watched(self):
        events.append("begins")
        result = work(self)
        events.append("ends")
        return result

    monkeypatch.setattr(job.PointJob, "work", watched)
    monkeypatch.setattr(turns, "_LONGEST_TURN", 60)
    threads(3)
    to.sweep(bare, {"eta": range(1, 7)}, **SHORT)
    assert events == ["begins", "ends"] * 6

    together = threading.Barrier(3, timeout=30)
    meet = AtEachPoint(lambda event: event.t == 1 and together.wait() < 0)
    result = to.sweep(lambda eta: bare(eta, callbacks=[meet]), {"eta": [1, 2, 3]}, **SHORT)
    assert (result.failure == "").all()


def test_few_points_are_submitted_ahead():
    submitted, ahead = [], []

    class Counting(ThreadPoolExecutor):
        def submit(self, *args):
            ahead.append(sum(not future.done() for future in submitted))
            submitted.append(super().submit(*args))
            return submitted[-1]

    with Counting(1) as pool:
        to.sweep(bare, {"eta": range(1, 9)}, executor=pool, **SHORT)
    assert len(ahead) == 8 and max(ahead) <= 2


def test_a_worker_forked_while_another_thread_seeds_does_not_hang(forked):
    has_lock, may_go = threading.Event(), threading.Event()

    def hold():
        with GLOBAL_GENERATORS:
            has_lock.set()
            may_go.wait()

    holder = threading.Thread(target=hold)
    holder.start()
    has_lock.wait()
    forked.submit(int).result()
    may_go.set()
    holder.join()
    assert forked.submit(_can_take_the_lock).result()
    result = to.sweep(lambda eta: bare(eta), {"eta": [0.5]}, executor=forked, **SHORT)
    assert result.simulation.sel(eta=0.5, drop=True).equals(alone(bare).simulation)


def _can_take_the_lock():
    is_free = GLOBAL_GENERATORS.acquire(blocking=False)
    if is_free:
        GLOBAL_GENERATORS.release()
    return is_free


class OnlyHere:
    def __reduce__(self):
        return __import__, ("a_module_that_workers_lack",)


@pytest.mark.parametrize(
    ("held", "words"),
    [(threading.Lock(), "cannot be sent.*lock"), (OnlyHere(), "cannot load.*workers_lack")],
)
def test_a_build_that_cannot_travel_says_so_and_spares_the_pool(held, words, forked):
    with pytest.raises(ValueError, match=words):
        to.sweep(lambda eta: held and bare(eta), {"eta": [1, 2]}, executor=forked, **SHORT)
    assert forked.submit(int).result() == 0


def test_a_broken_pool_keeps_the_finished_points(forked):
    def make(eta):
        return os._exit(1) if eta == 2 else bare(eta)

    with pytest.warns(RuntimeWarning, match="4 of 5 points failed"):
        result = to.sweep(make, {"eta": range(1, 6)}, executor=forked, **SHORT)
    assert [text[:6] for text in result.failure.values] == ["", *["Broken"] * 4]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_one_progress_bar_and_only_in_a_terminal(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(messages, "_PATIENCE", 0)
    to.sweep(lambda eta: bare(eta, progress=True), {"eta": [1, 2, 3]}, **SHORT)
    assert screen.getvalue().count("\n") == is_terminal
    assert ("3/3" in screen.getvalue()) == is_terminal
