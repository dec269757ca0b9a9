"""`torchonline run` gives what the same calls give in Python, and names bad input in one line."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchonline as to
from torchonline.cli import main
from torchonline.cli.values import keys_and_values

SCRIPT = """
from dataclasses import dataclass

import torchonline as to
from its_sizes import N

shared = to.Teacher(N)


@dataclass(frozen=True)
class Mine(to.Rule):
    eta: float

    def modulation(self, s):
        return self.eta * s.target


def build(eta, activation="sign", log_dir=None):
    modules = to.Student(N, activation=activation), to.Teacher(N, activation=activation)
    return to.Trainer(*modules, to.Hebbian(1 / eta), replicas=3, backend="torch", log_dir=log_dir)


def with_shared_teacher(eta=1):
    return to.Trainer(to.Student(N), shared, Mine(eta), backend="torch", theory=None)


def with_flag(noisy=False):
    pass


def forgetful():
    build(1)


if __name__ == "__main__":
    raise SystemExit("this part is not for the command")
"""
SHORT = ["--t-max", "1", "--times", "7"]


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch, without_pictures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (folder := Path("my code")).mkdir()
    (folder / "its_sizes.py").write_text("N = 30")
    (folder / "torch.py.txt").write_text("def (")
    (folder / "job.py").write_text(SCRIPT)


def run(function, *words):
    return main(["run", f"my code/job.py:{function}", *words])


def test_a_fit_is_that_of_the_seeded_function(capsys):
    assert run("build", "eta=2", "--seed", "3", *SHORT, "activation=sign") == 0
    build = runpy.run_path("my code/job.py")["build"]
    torch.manual_seed(3)
    expected, lines = build(2).fit(1, times=7), capsys.readouterr().out.splitlines()
    assert to.load("runs/job-build").simulation.identical(expected.simulation)
    assert lines[0].split() == ["t", "eps_g", "eps_g_sem", "eps_g_theory"]
    last = expected.summary().iloc[-1][lines[0].split()]
    assert [float(word) for word in lines[5].split()] == pytest.approx(last.tolist(), rel=1e-5)
    assert lines[-1] == f"The run is in {Path('runs/job-build').resolve()}"


@pytest.mark.filterwarnings("default::RuntimeWarning")
def test_commas_make_a_sweep_and_a_point_that_raises_loses_no_other(capsys):
    assert run("build", "eta=1,0,2", "--t-max", "1", "--times", "0.5,1", "--log-dir", "out") == 1
    printed = capsys.readouterr()
    assert printed.err.startswith("torchonline: warning: 1 of 3 points failed")
    assert [line.split()[:2] for line in printed.out.splitlines()[:4]] == [
        ["eta", "t"], ["1", "1"], ["0", "1"], ["2", "1"]
    ]  # fmt: skip
    build = runpy.run_path("my code/job.py")["build"]
    expected = to.sweep(build, {"eta": [1, 2]}, t_max=1, times=[0.5, 1])
    assert to.load("out").simulation.sel(eta=[1, 2]).identical(expected.simulation)


@pytest.mark.parametrize("keys", ["eta=1", "eta=1,2"])
def test_it_resumes_with_what_the_file_itself_draws(keys, capsys):
    printed = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        assert run("with_shared_teacher", keys, *SHORT, "--resume") == 0
        printed.append(capsys.readouterr().out)
    (folder,) = Path("runs").iterdir()
    assert printed[0] == printed[1]
    assert (to.load(folder).simulation.eps_g.sel(t=0) > 0.2).all()  # the student is no copy of it


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["job.py:build"], "there is no file job.py"),
        (["my code/job.py:with_flag", "noisy=True,false"], "write noisy=False"),
        (["my code/job.py"], "expected FILE:FUNCTION"),
        (["my code/torch.py.txt:f"], "invalid syntax (torch.py.txt, line 1)"),
        (["my code/job.py:biuld"], "has no function biuld; it defines Mine, build, "),
        (["my code/job.py:N"], "N must be a function that returns a Trainer"),
        (["my code/job.py:forgetful"], "forgetful must return a Trainer, got None"),
        (["my code/job.py:build", "etta=1,2"], "unexpected keyword argument 'etta'"),
        (["my code/job.py:build"], "missing a required argument: 'eta'"),
        (["my code/job.py:build", "eta=1,", "2"], "expected key=value"),
        (["my code/job.py:build", "eta=1", "eta=2"], "eta is given twice"),
        (["my code/job.py:build", "eta="], "eta lacks a value"),
        (["my code/job.py:build", "eta=0"], "job.py, line 20: ZeroDivisionError"),
        (["my code/job.py:build", "eta=open('x','w')"], "line 20: TypeError"),
        (["my code/job.py:build", "eta=1", "--times", "many"], "times must be a number"),
        (["my code/job.py:build", "eta=1", "log_dir=own", "--resume"], "has its own log_dir"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(words, message, capsys):
    assert main(["run", *words, "--t-max", "1"]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and (printed.out + printed.err).count("\n") == 1
    assert [path.name for path in Path().iterdir()] == ["my code"]


def test_values_are_literals_or_else_text():
    words = ["a=[1,-.5]", "b=1+2", "c='x,y'", "d=it's,None,1e3", "e=(1,2),(3,)", "f=a=b,", "g=1if"]
    assert keys_and_values(words) == (
        {"a": [1, -0.5], "b": "1+2", "c": "x,y", "g": "1if"},
        {"d": ["it's", None, 1000.0], "e": [(1, 2), (3,)], "f": ["a=b"]},
    )


PLAIN = st.none() | st.integers() | st.floats(-1e9, 1e9) | st.text("a,'\"\\[)= ", max_size=5)


@given(st.lists(PLAIN | st.lists(PLAIN, max_size=2) | st.tuples(PLAIN), min_size=2, max_size=3))
def test_any_literals_come_back(values):
    assert keys_and_values([f"x={','.join(map(repr, values))}"]) == ({}, {"x": values})
