"""The figure scripts run, write what they promise, and need only the public API."""

import ast
import csv
import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torchonline as to

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from experiments import all_figures, figure  # noqa: E402
from experiments.utsumi import ensemble  # noqa: E402

SCRIPTS = all_figures.PAPERS + all_figures.EXTRAS
SOURCES = sorted(
    path
    for folder in (".", "utsumi", "hara", "rules", "beyond")
    for path in (ROOT / "experiments" / folder).glob("*.py")
)


def run(script: str, log_dir: Path, *flags: str) -> None:
    draw = importlib.import_module(f"experiments.{script}").draw
    figure.main(draw, ["--log-dir", str(log_dir), *flags])


def read_data(folder: Path) -> list[dict[str, str]]:
    with (folder / "data.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(rows: list[dict[str, str]], name: str, **where: str) -> np.ndarray:
    return np.array([float(row[name]) for row in rows if where.items() <= row.items()])


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_only_the_public_api_is_used(path):
    public = {"to": to.__all__, "to.theory": to.theory.__all__}
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("torchonline")
        elif isinstance(node, ast.alias) and node.name.startswith("torchonline"):
            assert (node.name, node.asname) == ("torchonline", "to")
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert node.attr in public.get(owner, [node.attr])
            assert owner == "self" or node.attr.startswith("__") or not node.attr.startswith("_")


def test_every_script_is_listed_and_has_its_picture_and_command_in_the_manual():
    drawing = [path for path in SOURCES if "\ndef draw(" in path.read_text(encoding="utf-8")]
    assert {f"{path.parent.name}.{path.stem}" for path in drawing} == set(SCRIPTS)
    for page, scripts in (("figures.md", all_figures.PAPERS), ("beyond.md", all_figures.EXTRAS)):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        for script in scripts:
            name = figure.name_of(importlib.import_module(f"experiments.{script}").draw)
            assert f"(figures/{name}.png)" in text
            assert f"python experiments/{script.replace('.', '/')}.py" in text
            assert (ROOT / "docs" / "figures" / f"{name}.png").is_file()


def test_a_script_runs_as_a_file_from_any_folder_and_never_overwrites(tmp_path, monkeypatch):
    script = str(ROOT / "experiments" / "hara" / "fig3.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script])
    monkeypatch.setattr(sys, "path", [*sys.path])
    earlier = tmp_path / "runs" / "figures" / "hara-fig3"
    earlier.mkdir(parents=True)
    (earlier / "figure.png").write_text("an earlier run")

    runpy.run_path(script, run_name="__main__")

    assert [path.read_text() for path in earlier.iterdir()] == ["an earlier run"]
    rows = read_data(earlier.with_name("hara-fig3-2"))
    assert column(rows, "y", series="eq. 32")[0] == pytest.approx(2 * 5**0.5 - 3)


@pytest.mark.parametrize(
    ("script", "curves"), [("utsumi.fig5", "COUNTS"), ("hara.fig2", "OUTPUT_COUNTS")]
)
@pytest.mark.usefixtures("without_pictures")  # of the single runs
def test_a_script_writes_its_picture_its_data_and_its_runs(script, curves, tmp_path, monkeypatch):
    monkeypatch.setattr(f"experiments.{script}.{curves}", (1, 3))
    run(script, tmp_path, "--device", "cpu")

    (folder,) = tmp_path.iterdir()
    with Image.open(folder / "figure.png") as picture:
        assert min(picture.size) > 400
    assert (folder / "figure.pdf").read_bytes().startswith(b"%PDF")
    runs = [path for path in folder.iterdir() if path.is_dir()]
    assert len(runs) == 2
    for path in runs:
        assert to.load(path).simulation.sizes["t"] > 100
        assert all(any((path / part).glob("events.*")) for part in ("simulation", "theory"))
    rows = read_data(folder)
    for kind, least in (("simulation", 40), ("theory", 200)):
        values = column(rows, "y", panel="a", kind=kind)
        assert len(values) >= least
        assert np.isfinite(values).all()


def test_the_data_are_the_mean_and_standard_error_of_what_was_drawn(tmp_path):
    def draw(page: figure.Figure) -> None:
        panel = page.panel("x", "y")
        panel.simulation("a", [1, 2], [[1, 3], [5, 9]])
        panel.theory("a", [1, 2], [2.5, 6.5])

    rows = read_data(figure.make(draw, tmp_path, torch.device("cpu")))
    assert column(rows, "y", kind="simulation") == pytest.approx([2, 7])
    assert column(rows, "standard_error", kind="simulation") == pytest.approx([1, 2])
    assert column(rows, "y", kind="theory") == pytest.approx([2.5, 6.5])


def test_all_figures_collects_the_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(all_figures, "PAPERS", ("hara.fig3",))
    all_figures.main(
        ["--log-dir", str(tmp_path / "runs"), "--pictures", str(tmp_path / "pictures")]
    )
    assert [path.name for path in (tmp_path / "pictures").iterdir()] == ["hara-fig3.png"]


def test_an_unusable_device_is_refused_before_anything_is_written(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("hara.fig3", tmp_path, "--device", "abacus")
    assert "cannot use 'abacus'" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("count", "q"), [(1, 0.49), (10, 0.49), (3, 0.8)])
def test_the_teachers_are_sign_flips_with_the_nominal_cosines(count, q):
    teachers = ensemble.draw_teachers(count, q)
    truth, members = teachers.truth.weight[0].double(), teachers.weight[:, 0].double()
    assert (members.abs() == truth.abs()).all()
    assert (members @ truth).mean() / (truth @ truth) == pytest.approx(0.7, abs=0.001)
    mean_q = (members @ members.T).mean() / (truth @ truth)
    assert mean_q == pytest.approx(q + (1 - q) / count, abs=0.001)
