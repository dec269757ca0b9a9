"""Files that earlier versions wrote. Add new ones for a new format, and never rewrite these."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import RunningBaseline, every_pair

import torchonline as to

FIXTURES = Path(__file__).parent / "fixtures"


def run(folder, engine, backend, callbacks=()):
    """The run that left `fixtures/fit-v1`, stopped at t = 1. Its weights need no generator."""
    teacher, student = (
        to.Teacher(24, 2, activation="linear"),
        to.Student(24, 2, activation="linear"),
    )
    teacher.weight.copy_(torch.eye(24)[:2])
    student.weight.data = torch.eye(24)[2:4].clone()
    rule = to.DNP(0.1, 0.01) if engine == "overlap" else RunningBaseline(0.05)
    trainer = to.Trainer(
        student, teacher, rule, replicas=4, seed=7, engine=engine, backend=backend, test_size=10,
        watch={"first": teacher}, log_dir=folder, resume=True, callbacks=callbacks,
    )  # fmt: skip
    return trainer.fit(2, times=5)


def test_a_result_of_format_1_opens():
    result = to.load(FIXTURES / "fit-v1" / "result.nc")
    assert (result.engine, result.backend, result.seed) == ("overlap", "compiled", 7)
    assert result.settings[0]["rule"] == "DNP(eta=0.1, perturbation_var=0.01, gamma=1.0)"
    assert dict(result.simulation.eps_watch.sizes) == {"replica": 4, "t": 3, "watched": 1}
    assert len(result.simulation) == 9 and np.allclose(result.simulation.eps_g[:, 0], 2)
    expected = to.theory.hara.error([0, 0.5, 1], eta=0.1, units=2, perturbation_var=0.01)
    assert result.theory.eps_g.values == pytest.approx(expected)


@every_pair
def test_a_checkpoint_of_format_1_resumes(engine, backend, tmp_path):
    source = FIXTURES / "fit-v1" / f"{engine}-{backend}.pt"
    shutil.copy(source, tmp_path / "checkpoint.pt")
    errors = run(tmp_path, engine, backend).simulation.eps_g.values
    assert np.array_equal(errors[:, :3].T, torch.load(source, weights_only=True)["values"]["eps_g"])
    assert errors.shape == (4, 5) and np.isfinite(errors).all()
    if backend == "compiled":  # its examples do not depend on the version of torch
        unbroken = run(tmp_path / "whole", engine, backend).simulation.eps_g
        np.testing.assert_allclose(errors, unbroken, rtol=1e-4)
