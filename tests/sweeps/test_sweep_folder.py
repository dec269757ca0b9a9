"""A sweep's folder: TensorBoard, interruptions, resuming, and what it refuses."""

import errno
import io
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sweep_killed
import torch
from problems import standard_error
from sweep_cases import (
    SHORT,
    AtEachPoint,
    alone,
    assert_same,
    bare,
    build,
    contents,
    scalars,
    summaries,
)
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

import torchonline as to
from torchonline.results import events
from torchonline.results.folder import locked
from torchonline.sweeps import job, store

GRID = {"eta": [0.2, 0.5, 1.0]}
FIXTURE = Path(__file__).parents[1] / "fixtures" / "sweep-v1"
MOST_CURVES_DRAWN = store._MOST_CURVES_DRAWN


@pytest.fixture(autouse=True)
def in_order_and_without_pictures(monkeypatch):
    monkeypatch.setattr(store, "_MOST_CURVES_DRAWN", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


class Watched:
    """A build that notes what it trains, and calls `action()` at eta = 0.5 and t = 1."""

    def __init__(self, action=None):
        self.action, self.trained = action, []

    def __call__(self, eta):
        def note(event):
            self.trained.append((eta, event.t))
            if self.action is not None and (eta, event.t) == (0.5, 1):
                action, self.action = self.action, None
                action()

        return bare(eta, callbacks=[AtEachPoint(note)])


@pytest.fixture
def press_ctrl_c(monkeypatch):
    """An action that returns once the sweep has cancelled the running point."""
    controls, controlled = [], job.controlled

    def noting_the_control(trainer, config, control):
        controls.append(control)
        return controlled(trainer, config, control)

    def press():
        os.kill(os.getpid(), signal.SIGINT)
        assert controls[-1].cancelled.wait(60)

    monkeypatch.setattr(job, "controlled", noting_the_control)
    return press


@pytest.fixture(scope="module")
def unbroken():
    return to.sweep(bare, GRID, **SHORT)


@pytest.fixture
def interrupted(tmp_path, press_ctrl_c):
    """One point finished, one with a checkpoint, and one not begun."""
    with pytest.raises(KeyboardInterrupt) as info:
        to.sweep(Watched(press_ctrl_c), GRID, log_dir=tmp_path / "s", **SHORT)
    return info.value.result


def hparams_rows(folder):
    """What TensorBoard's own back end gives to the HParams tab."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=100, allowed_statuses=api_pb2.Status.values()
    )
    groups = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    return {
        group.name: (
            {name: getattr(v, v.WhichOneof("kind")) for name, v in group.hparams.items()},
            {metric.name.tag: metric.value for metric in group.metric_values},
        )
        for group in groups.session_groups
    }


@pytest.mark.parametrize("outside", [False, True])
def test_each_point_is_a_tensorboard_run(outside, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_MOST_CURVES_DRAWN", 0 if outside else MOST_CURVES_DRAWN)
    with ThreadPoolExecutor(1) as pool:
        executor = pool if outside else None
        grid = {"eta": [0.2], "count": [10, 1]}
        result = to.sweep(build, grid, log_dir=tmp_path, executor=executor, **SHORT)
    assert_same(to.load(result.log_dir), result)
    assert [path.name for path in tmp_path.rglob("*.png")] == ["curves.png"] * (not outside)
    assert not list(tmp_path.rglob("*.pt"))
    for run, data in (("simulation", result.simulation.mean("replica")), ("theory", result.theory)):
        steps, values = scalars(tmp_path / "eta=0.2,count=10" / run)
        assert steps == [0, 500, 1000, 1500, 2000]
        np.testing.assert_allclose(values, data.eps_g.sel(eta=0.2, count=10), rtol=1e-6)
    errors, line = (data.eps_g.values[0, 0, ..., 1:] for data in (result.simulation, result.theory))
    gaps = scalars(tmp_path / "eta=0.2,count=10" / "simulation", "gap_in_standard_errors/eps_g")[1]
    np.testing.assert_allclose(gaps, (errors.mean(0) - line) / standard_error(errors), rtol=1e-6)
    images = [value.image.encoded_image_string for _, value in summaries(tmp_path)]
    assert images == [path.read_bytes() for path in tmp_path.glob("*.png")]


def test_hparams_lists_every_point_of_sweeps_with_different_keys(tmp_path):
    first = to.sweep(bare, {"eta": [0.2]}, log_dir=tmp_path / "a", **SHORT)
    with pytest.warns(RuntimeWarning, match="failed"):
        grid = {"engine": ["auto", "no/such"], "progress": [False]}
        to.sweep(bare, grid, log_dir=tmp_path / "b", **SHORT)
    rows = hparams_rows(tmp_path)
    assert {name: row[0] for name, row in rows.items()} == {
        "a/eta=0.2": {"eta": 0.2, "(status)": "finished"},
        "b/engine=auto,progress=False": {
            "engine": "auto", "progress": False, "(status)": "finished"
        },
        "b/engine=no_such,progress=False": {
            "engine": "no/such", "progress": False, "(status)": "failed"
        },
    }  # fmt: skip
    metrics = rows["a/eta=0.2"][1]
    assert min(metrics) == "Final/eps_g"  # the tab shows only the first few
    assert metrics["Final/eps_g"] == pytest.approx(first.simulation.eps_g[0, :, -1].mean().item())


def test_ctrl_c_keeps_finished_points_and_a_checkpoint(interrupted, unbroken):
    assert ["interrupted" in text for text in interrupted.failure.values] == [False, True, True]
    assert interrupted.simulation.sel(eta=0.2).equals(unbroken.simulation.sel(eta=0.2))
    make = Watched()
    resumed = to.sweep(make, GRID, log_dir=interrupted.log_dir, resume=True, **SHORT)
    assert_same(resumed, unbroken)
    assert [point for point in make.trained if point[0] < 1] == [(0.5, 1.5), (0.5, 2)]
    assert not list(interrupted.log_dir.rglob("*.pt"))


def test_ctrl_c_interrupts_a_build_that_never_ends():
    def endless(eta):
        os.kill(os.getpid(), signal.SIGINT)
        for _ in range(6000):
            threading.Event().wait(0.01)
        ran_out.append(eta)

    ran_out = []
    with pytest.raises(KeyboardInterrupt):
        to.sweep(endless, GRID, **SHORT)
    for thread in threading.enumerate():
        if thread.name.startswith("sweep"):
            thread.join()
    assert not ran_out


def test_the_sweep_goes_on_if_the_programs_own_handler_returns(tmp_path, unbroken, press_ctrl_c):
    handled = []
    previous = signal.signal(signal.SIGINT, lambda *args: handled.append(True))
    try:
        result = to.sweep(Watched(press_ctrl_c), GRID, log_dir=tmp_path, **SHORT)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert handled == [True]
    assert_same(result, unbroken)


def test_a_sweep_that_is_killed_or_terminated_resumes_to_the_unbroken_one(tmp_path):
    (*kills, last), terminated = sweep_killed.run_all(tmp_path)
    assert last == 0 and len(kills) >= 4 and set(kills) == {-signal.SIGKILL}
    assert terminated == -signal.SIGTERM

    stopped = tmp_path / "terminated"
    assert len(list(stopped.glob("*/point.npz"))) == 2
    assert (stopped / "eta=0.5,count=1" / "checkpoint.pt").exists()
    grid = {"eta": [0.2, 0.5], "count": [1, 3]}
    to.sweep(build, grid, t_max=3, times=7, log_dir=stopped, resume=True)

    whole = tmp_path / "unbroken"
    runs = [path.relative_to(whole) for path in whole.glob("*/*") if path.is_dir()]
    assert len(runs) == 8
    for folder in (tmp_path / "killed", stopped):
        assert_same(to.load(folder), to.load(whole))
        assert hparams_rows(folder) == hparams_rows(whole)
        for run in runs:
            steps, values = scalars(folder / run)
            assert steps == list(range(0, 3001, 500))
            np.testing.assert_array_equal(values, scalars(whole / run)[1])


def fail():
    raise OSError("the user's own file is missing")


@pytest.mark.parametrize("mended", [False, True])
def test_resume_retries_a_failed_point_with_its_checkpoint_unless_it_was_changed(
    mended, tmp_path, monkeypatch
):
    monkeypatch.setattr("torchonline.training.loop.CHECKPOINT_SECONDS", 0)
    with pytest.warns(RuntimeWarning, match="eta=0.5: OSError"):
        to.sweep(Watched(fail), GRID, log_dir=tmp_path, **SHORT)
    assert "in fail" in (tmp_path / "eta=0.5" / "error.txt").read_text()

    watched = Watched()
    eta = 0.6 if mended else 0.5
    result = to.sweep(
        lambda eta, used=eta: watched(used if eta == 0.5 else eta),
        GRID, log_dir=tmp_path, resume=True, **SHORT,
    )  # fmt: skip
    assert watched.trained == [(eta, t) for t in [0, 0.5] * mended + [1, 1.5, 2]]
    assert result.simulation.sel(eta=0.5, drop=True).equals(alone(bare, eta=eta).simulation)
    assert not (tmp_path / "eta=0.5" / "error.txt").exists()
    assert hparams_rows(tmp_path)["eta=0.5"][0]["(status)"] == "finished"


def other_start(eta):
    trainer = bare(eta)
    trainer.student.weight.data *= 2
    return trainer


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"grid": {"eta": [0.2, 0.5]}}, r"grid was .*1.0\]} and is now"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"t_max": 3}, "t_max was 2.0"),
        ({"times": [0, 0.4, 1, 1.5, 2]}, "times differ"),
        ({"build": lambda eta: bare(eta, replicas=3)}, "replicas was 4 and is now 3"),
        ({"build": lambda eta: bare(0.6 if eta == 0.5 else eta)}, "changed at eta=0.5.*rule was"),
        ({"build": other_start}, "the student's weights differ"),
        ({"build": lambda eta: 1 / 0}, "now fails with ZeroDivisionError"),
    ],
)
def test_resume_refuses_other_settings_and_changes_nothing(changes, words, interrupted):
    before = contents(interrupted.log_dir)
    given = {"build": bare, "grid": GRID, **SHORT} | changes
    with pytest.raises(ValueError, match=f"Cannot resume.*{words}"):
        to.sweep(**given, log_dir=interrupted.log_dir, resume=True)
    assert contents(interrupted.log_dir) == before


def cut(content):
    return content[: len(content) // 2]


def flip_a_number(content):
    at = content.index(np.float64(1.5).tobytes())
    return content[:at] + b"\1" + content[at + 1 :]


def newer(content):
    if content.startswith(b"{"):
        return json.dumps(json.loads(content) | {"format_version": 99}).encode()
    arrays, buffer = dict(np.load(io.BytesIO(content))), io.BytesIO()
    np.savez(buffer, **arrays | {"details": np.frombuffer(newer(bytes(arrays["details"])), "u1")})
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "alter", "words"),
    [
        ("sweep.json", cut, "damaged"),
        ("sweep.json", newer, "version 99.*Upgrade"),
        ("eta=0.2/point.npz", cut, "damaged.*Delete it"),
        ("eta=0.2/point.npz", flip_a_number, "damaged"),
        ("eta=0.2/point.npz", newer, "version 99.*Upgrade"),
        ("eta=0.5/checkpoint.pt", cut, "damaged"),
        ("eta=0.5/started.json", cut, "damaged"),
    ],
)
def test_resume_refuses_a_damaged_or_newer_file(name, alter, words, interrupted):
    path = interrupted.log_dir / name
    path.write_bytes(alter(path.read_bytes()))
    before = contents(interrupted.log_dir)
    with pytest.raises(ValueError, match=f"{path.name}.*{words}"):
        to.sweep(bare, GRID, log_dir=interrupted.log_dir, resume=True, **SHORT)
    assert contents(interrupted.log_dir) == before


def test_a_folder_that_is_busy_is_never_mixed(tmp_path):
    folder, grid = tmp_path / "s", {"eta": [1]}
    with locked(folder):
        with pytest.raises(BlockingIOError, match="Another process"):
            to.sweep(bare, grid, log_dir=folder, resume=True, **SHORT)
        with pytest.warns(UserWarning, match="is taken, so this sweep is in .*s-2"):
            assert to.sweep(bare, grid, log_dir=folder, **SHORT).log_dir.name == "s-2"
    assert not contents(folder)


def test_a_running_sweep_holds_its_folder(tmp_path):
    def intrude():
        with pytest.raises(BlockingIOError), locked(tmp_path):
            pass

    make = Watched(intrude)
    to.sweep(make, GRID, log_dir=tmp_path, **SHORT)
    assert make.action is None


@pytest.mark.parametrize("target", [(os, "fsync"), (events, "append_bytes")])
def test_a_full_disk_ends_the_sweep_and_keeps_what_it_has(target, tmp_path, monkeypatch, unbroken):
    write = getattr(*target)

    def fills_up(*args):
        if (tmp_path / "eta=0.2" / "point.npz").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(*target, fills_up)
        to.sweep(bare, GRID, log_dir=tmp_path, **SHORT)
    make = Watched()
    assert_same(to.sweep(make, GRID, log_dir=tmp_path, resume=True, **SHORT), unbroken)
    assert {eta for eta, _ in make.trained} == {0.5, 1}


def test_the_files_of_format_1_still_open(tmp_path):
    saved = to.load(FIXTURE)
    assert saved.simulation.eps_g.sizes == {"eta": 2, "count": 2, "replica": 4, "t": 5}
    assert saved.engine.sel(eta=0.5, count=3) == "overlap"
    assert saved.failure.sel(eta=0.5, count=0).item().startswith("ValueError")
    assert saved.theory.eps_g.sel(count=3).notnull().all()

    folder = shutil.copytree(FIXTURE, tmp_path / "s")
    with pytest.warns(RuntimeWarning, match="2 of 4 points failed"):
        grid = {"eta": [0.2, 0.5], "count": [0, 3]}
        resumed = to.sweep(build, grid, log_dir=folder, resume=True, **SHORT)
    assert resumed.simulation.identical(saved.simulation)
