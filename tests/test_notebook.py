"""The quickstart notebook, in a real kernel that has no ipywidgets."""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "experiments" / "quickstart.ipynb"

BEFORE = """
import sys
sys.modules["ipywidgets"] = None
import torchonline._support.messages
torchonline._support.messages._PATIENCE = 0  # these runs are too short for a bar
"""

AFTER = """
import json, time, urllib.request, psutil, tensorboard.manager
(board,) = tensorboard.manager.get_all()
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
try:
    for _ in range(600):  # it loads in the background
        tags = json.load(direct.open(f"http://localhost:{board.port}/data/plugin/scalars/tags"))
        if {"margin/theory", "sweep/kappa=0.1/simulation"} <= set(tags):
            print("served")
            break
        time.sleep(0.1)
finally:
    psutil.Process(board.pid).terminate()
"""


def test_the_notebook_runs_with_progress_bars_and_without_warnings(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")  # the kernel sets its own
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR"):  # no other board, profile or kernel
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    notebook.cells = [nbformat.v4.new_code_cell(BEFORE), *notebook.cells]
    notebook.cells.append(nbformat.v4.new_code_cell(AFTER))
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "t = 20 of 20" in printed and "3/3" in printed and "served" in printed
    assert "Warning" not in printed
    shown = [output.data for output in outputs if "data" in output]
    assert sum("image/png" in data for data in shown) == 2
    assert any("eps_g_theory" in data.get("text/html", "") for data in shown)
