"""Nothing of the user's is lost, and no file tells on which machine it was written."""

import json
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

import h5py
import matplotlib.figure
import numpy as np
import pytest
import torch
from problems import StopAt, read_scalars, snapshot
from sweep_cases import SHORT, AtEachPoint, bare

import torchonline as to
from torchonline._support.files import without_folders

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.usefixtures("without_pictures")


def run(log_dir, resume=False, t_max=1, **options):
    torch.manual_seed(0)
    return bare(log_dir=log_dir, resume=resume, **options).fit(t_max, times=3)


def sweep(log_dir, resume=False, build=bare):
    return to.sweep(build, {"eta": [1, 2]}, log_dir=log_dir, resume=resume, **SHORT)


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / name).read_text() == "mine" for name in names)


def test_save_replaces_only_a_result(tmp_path):
    result = run(None)
    put(tmp_path, "table.csv", "notes", "notes.nc")
    with h5py.File(tmp_path / "data.nc", "w") as file:
        file["x"] = [1.0]
    before = snapshot(tmp_path)
    for name in ("table.csv", "new/x.CSV"):
        with pytest.raises(ValueError, match=r"only netCDF.*to_dataframe\(\)\.to_csv"):
            result.save(tmp_path / name)
    for name in ("notes", "notes.nc", "data.nc", "."):
        with pytest.raises(FileExistsError, match="is not a result"):
            result.save(tmp_path / name)
    assert snapshot(tmp_path) == before and not (tmp_path / "new").exists()

    (tmp_path / "eta=0.5").touch()
    shutil.copy(FIXTURES / "fit-v1" / "result.nc", tmp_path / "old.nc")
    for name in ("eta=0.5", "eta=0.5", "old.nc"):
        result.save(tmp_path / name)
        assert to.load(tmp_path / name).simulation.identical(result.simulation)


@pytest.mark.skipif(os.name == "nt", reason="Windows has other links and modes")
def test_a_file_that_is_replaced_keeps_its_link_and_its_mode(tmp_path):
    folder, backup = run(tmp_path / "run").log_dir, tmp_path / "backup"
    shutil.copytree(folder, backup, copy_function=os.link)
    before, modes = snapshot(backup), {"result.nc": 0o600, "checkpoint.pt": 0o664}
    for name, mode in modes.items():
        (folder / name).rename(tmp_path / name).chmod(mode)
        (folder / name).symlink_to(Path("..", name))
    run(folder, resume=True, t_max=2)
    for name, mode in modes.items():
        assert (folder / name).is_symlink()
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == mode
    assert to.load(tmp_path / "result.nc").simulation.t[-1] == 2
    assert snapshot(backup) == before


def test_a_run_leaves_a_users_files_in_its_folder(tmp_path, monkeypatch):
    monkeypatch.undo()  # this one draws
    are_there = put(tmp_path, ".thesis.tex.partial")
    assert run(tmp_path).log_dir == tmp_path
    first = (tmp_path / "curves.png").read_bytes()
    events_are_there = put(tmp_path, "simulation/events.out.tfevents.17.host.123.0")
    run(tmp_path, resume=True, t_max=2)
    assert are_there() and events_are_there() and (tmp_path / "curves.png").read_bytes() != first

    matplotlib.figure.Figure().savefig(tmp_path / "curves.png")
    own = (tmp_path / "curves.png").read_bytes()
    with pytest.warns(UserWarning, match="a file of yours"):
        run(tmp_path, resume=True, t_max=2)
    assert (tmp_path / "curves.png").read_bytes() == own


def test_a_callbacks_own_checkpoint_is_not_replaced(tmp_path):
    saving = AtEachPoint(lambda event: torch.save({"mine": 1}, tmp_path / "checkpoint.pt"))
    with pytest.raises(FileExistsError, match="is not a checkpoint"):
        run(tmp_path, callbacks=[saving])
    assert torch.load(tmp_path / "checkpoint.pt") == {"mine": 1}


def test_a_sweep_leaves_a_users_files_in_its_folders(tmp_path):
    expected = sweep(tmp_path)
    names = ("checkpoint_best.pt", "checkpoint.pt", "checkpoint-2.pt", "error.txt", ".a.partial")
    are_there = put(tmp_path / "eta=1", *names, ".owner", "events.out.tfevents.17.host.123.0")
    copy = shutil.copy(FIXTURES / "fit-v2" / "checkpoint.pt", tmp_path / "eta=1/checkpoint-old.pt")
    (tmp_path / "eta=1" / "point.npz").unlink()
    assert sweep(tmp_path, resume=True).simulation.identical(expected.simulation)
    assert are_there() and copy.exists()


@pytest.mark.parametrize("train", [run, sweep])
@pytest.mark.parametrize("name", ["script.py", "result.nc", "checkpoint.pt", ".owner", ".lock"])
def test_among_other_files_it_takes_a_subfolder(train, name, tmp_path):
    folder, kind = tmp_path / "project", train.__name__
    is_there = put(folder, name)
    with pytest.warns(UserWarning, match=f"holds other files, so this {kind} is in") as said:
        assert train(folder).log_dir == folder / kind
    assert [warning.filename for warning in said] == [__file__]
    with pytest.warns(UserWarning, match="holds other files"):
        assert train(folder, resume=True).log_dir == folder / kind
    assert is_there() and {path.name for path in folder.iterdir()} == {name, kind}
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.filterwarnings("ignore:The log_dir")
@pytest.mark.parametrize("train", [run, sweep])
def test_resuming_finds_its_subfolder_unless_there_are_several(train, tmp_path):
    kind = train.__name__
    is_there = put(tmp_path, f"{kind}/notes.txt")
    assert [train(tmp_path, resume=True).log_dir.name for _ in range(2)] == [f"{kind}-2"] * 2
    assert train(tmp_path).log_dir.name == f"{kind}-3" and is_there()
    with pytest.raises(ValueError, match=f"several {kind}s, {kind}-2, {kind}-3"):
        train(tmp_path, resume=True)


def test_it_says_once_where_it_went_and_never_leaves_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(".").log_dir == tmp_path
    trainer = bare(log_dir=".")
    with pytest.warns(UserWarning, match="this run is in"):
        trainer.fit(1)
    assert trainer.fit(2).log_dir == tmp_path / "run"


@dataclass(frozen=True)
class FromFile(to.Rule):
    source: str

    def modulation(self, s):
        return s.target


def test_no_file_holds_a_folder_of_this_machine(tmp_path):
    private = tmp_path / "my secret"

    def build(eta):
        if eta == 2:
            (private / "missing.npy").read_bytes()
        return to.Trainer(to.Student(30), to.Teacher(30), FromFile(f"{private}/f.npy"), theory=None)

    rule = build(1).rule
    to.Trainer(to.Student(30), to.Teacher(30), rule, theory=None, log_dir=private / "run").fit(1)
    with pytest.warns(RuntimeWarning, match="my secret"):  # on the screen it helps
        sweep(private / "sweep", build=build)
    for content in snapshot(private).values():
        assert b"secret" not in content and str(Path(to.__file__).parent).encode() not in content
    with pytest.warns(RuntimeWarning):
        sweep(private / "sweep", resume=True, build=build)

    moved = private.rename(tmp_path / "moved")
    assert to.load(moved / "run").log_dir == moved / "run"
    loaded = to.load(moved / "sweep" / "result.nc")
    assert loaded.log_dir == moved / "sweep" and "…/missing.npy" in loaded.failure.values[1]


def test_the_folder_in_a_file_of_a_release_is_dropped(tmp_path):
    path = Path(shutil.copy(FIXTURES / "fit-v1" / "result.nc", tmp_path))
    with h5py.File(path, "a") as file:
        file.attrs["run"] = json.dumps(json.loads(file.attrs["run"]) | {"log_dir": "/home/secret"})
    loaded = to.load(path)
    loaded.save(path)
    assert loaded.log_dir == tmp_path and b"secret" not in path.read_bytes()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/a b/c/d.py", line 3, in /x/y', 'File "…/d.py", line 3, in …/y'),
        (r"No such file: 'C:\\Users\\Ada B\\x.npy'", "No such file: '…/x.npy'"),
        ("f(a='/x/y', b='1/N', c='/u/v')", "f(a='…/y', b='1/N', c='…/v')"),
        ("(1 + t)/N/2, a / b / c, runs/a/b and https://x.org/y/z", None),
    ],
)
def test_only_absolute_folders_leave_a_text(text, expected):
    assert without_folders(text) == (expected or text)


def test_a_resumed_run_has_the_charts_of_an_unbroken_one(tmp_path):
    def charts(folder, stop):
        torch.manual_seed(0)
        student = to.Student(30, 2, activation="linear", readout="sum")
        two, three = (to.Teacher(30, k, activation="linear", readout="sum") for k in (2, 3))
        trainer = to.Trainer(
            student, two, to.GradientRule(0.1), replicas=3, log_dir=folder, resume=True,
            watch={"two": two}, callbacks=[StopAt(stop)],
        )  # fmt: skip
        trainer.fit(1, times=3)
        trainer.fit(2, times=3, teacher=three, rule=to.GradientRule(0.1, readout_eta=0.1))
        trainer.fit(3, times=3, teacher=two)
        trainer.fit(4, times=3, teacher=three)
        return [read_scalars(folder / name) for name in ("simulation", "theory")]

    unbroken = charts(tmp_path / "unbroken", 9)
    assert unbroken[0]["R_matrix/0,2"][:, 0].tolist() == [1500, 2000, 3500, 4000]
    assert unbroken[0]["readout/0"][0, 0] == unbroken[1]["R_matrix/0,2"][0, 0] == 1500
    charts(tmp_path / "resumed", 3.5)
    np.testing.assert_equal(charts(tmp_path / "resumed", 9), unbroken)
