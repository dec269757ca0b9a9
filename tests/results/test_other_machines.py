"""A job outlives a broken Matplotlib, a file system without locks, and Windows' open files."""

import errno
import os
from pathlib import Path

import matplotlib
import pytest
import torch
from problems import fit, run_python, single, snapshot, trainer_for
from sweep_cases import SHORT, bare

import torchonline as to
from torchonline.results.folder import RUN, claimed

GRID = {"eta": [0.2, 0.5]}


def test_pictures_need_no_latex(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with matplotlib.rc_context({"text.usetex": True}):
        fit(single(), to.Hebbian(1.0), log_dir=tmp_path / "fit")
        to.sweep(bare, GRID, log_dir=tmp_path / "sweep", **SHORT)
        assert matplotlib.rcParams["text.usetex"]
    assert len(list(tmp_path.glob("*/curves.png"))) == 2


BAD_BACKEND = """
import sys, warnings, torchonline as to
def build(eta, **options):
    return to.Trainer(to.Student(30), to.Teacher(30), to.Hebbian(eta), theory=None, **options)
with warnings.catch_warnings(record=True) as caught:
    build(1, log_dir=sys.argv[1]).fit(1)
    print("dask.array" in sys.modules)
    to.sweep(build, {"eta": [1]}, t_max=1, log_dir=sys.argv[2])
print(sum("check MPLBACKEND" in str(warning.message) for warning in caught))
"""


def test_a_matplotlib_that_cannot_be_imported_costs_only_the_picture(tmp_path):
    folders = [tmp_path / "fit", tmp_path / "sweep"]
    printed = run_python(BAD_BACKEND, *folders, env=os.environ | {"MPLBACKEND": "not_installed"})
    assert printed.split() == ["False", "2"]  # nor does a logged fit pay for importing Dask
    assert [to.load(folder).simulation.sizes["t"] for folder in folders] == [201, 201]


def test_a_picture_that_fails_does_not_leave_an_earlier_one(tmp_path, monkeypatch):
    trainer = trainer_for(single(), theory=None, log_dir=tmp_path)
    trainer.fit(1)
    monkeypatch.setattr("torchonline.training.store.overview", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="Could not draw.*ZeroDivisionError"):
        assert trainer.fit(2).simulation.t[-1] == 2
    assert not (tmp_path / "curves.png").exists()


# To filelock 3.20 every refusal is EAGAIN, a lock that is busy.
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.EAGAIN])
def test_a_file_system_without_locks(number, tmp_path, monkeypatch, without_pictures):
    def refuse(*_):
        assert not (tmp_path / "a-9").exists()  # or it would try one name after another for ever
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    # Claimed by a process that has written nothing yet.
    with claimed(tmp_path / "a", RUN), pytest.warns(UserWarning, match="is in .*a-2"):
        fit(single(), to.Hebbian(1.0), log_dir=tmp_path / "a")
    for resume in (False, True):
        result = to.sweep(bare, GRID, log_dir=tmp_path / "a", resume=resume, **SHORT)
        assert result.log_dir.name == "a" and (result.failure == "").all()


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_without_locks_the_earlier_of_two_processes_gives_way(
    kind, tmp_path, monkeypatch, without_pictures
):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def train(t_max, callbacks):
        torch.manual_seed(0)
        folder = {"log_dir": tmp_path, "resume": True}
        if kind == "run":
            return bare(callbacks=callbacks, **folder).fit(t_max, times=3)
        return to.sweep(lambda eta: bare(eta, callbacks=callbacks), {"eta": [1]}, **folder, **SHORT)

    class StartsAnother(to.Callback):
        def on_start(self, event):
            later.append(train(2, []))
            later.append(snapshot(tmp_path))

    later = []
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with pytest.raises(BlockingIOError, match="Another process has begun"):
        train(1, [StartsAnother()])
    assert to.load(tmp_path).simulation.identical(later[0].simulation)
    assert snapshot(tmp_path) == later[1]


@pytest.mark.parametrize(("held_for", "survives"), [(0.5, True), (8, True), (1e9, False)])
def test_a_reader_that_holds_the_checkpoint_on_windows(
    held_for, survives, tmp_path, monkeypatch, without_pictures
):
    slept, replace = [], Path.replace

    def replace_unless_open(source, target):
        if target.name == "checkpoint.pt" and target.exists() and sum(slept) < held_for:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr("time.sleep", slept.append)
    trainer = trainer_for(single(), theory=None, log_dir=tmp_path)
    if survives:
        trainer.fit(1)
        assert sum(slept) >= held_for and (tmp_path / "result.nc").exists()
    else:
        with pytest.raises(PermissionError, match=r"checkpoint\.pt"):
            trainer.fit(1)
        assert trainer.result.simulation.t[-1] == 1
