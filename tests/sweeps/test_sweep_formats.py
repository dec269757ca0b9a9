"""A sweep that an earlier release began does not mix two meanings of an error."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_runs
from sweep_cases import scalars

import torchonline as to

FIXTURES = Path(__file__).parents[1] / "fixtures"


def sweep(folder):
    def build(case):
        given, options, _ = getattr(stored_runs, case)()
        return to.Trainer(*given, replicas=2, seed=7, theory=None, **options)

    grid = {"case": ["classifier", "data"]}
    return to.sweep(build, grid, t_max=2, times=3, log_dir=folder, resume=True).simulation


@pytest.mark.parametrize("fixture", ["sweep-v1-errors", "sweep-v2"])
def test_stored_errors_have_todays_meaning(fixture, tmp_path, without_pictures):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "sweep")
    stored = dict(np.load(folder / "case=data" / "point.npz"))
    on_data = stored.get("simulation.eps_train", stored.get("simulation.eps_test"))
    for _ in range(2):  # the second time it reads what the first has converted
        result = sweep(folder)
        classifier = result.sel(case="classifier")
        np.testing.assert_allclose(classifier.eps_g, np.arccos(classifier.R_J) / np.pi, rtol=1e-4)
        assert "eps_test" not in result and (result.eps_train.sel(case="data") == on_data).all()
    if fixture == "sweep-v1-errors":
        charted = scalars(folder / "case=classifier" / "simulation")[1]
        np.testing.assert_allclose(charted, classifier.eps_g.mean("replica"), rtol=1e-6)
