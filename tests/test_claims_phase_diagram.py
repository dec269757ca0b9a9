"""The claim of the phase diagram over the learning rate and the drift."""

import sys
from pathlib import Path

import numpy as np
from problems import assert_mean

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import phase_diagram


def test_a_student_follows_the_drift_only_between_two_rates():
    grid = {"eta": np.array([0.005, 0.08, 0.19]), "drift": [0.1]}
    expected = np.array([0, 1 - 0.1 / (4 * 0.08 - 24 * 0.08**2), 0])
    np.testing.assert_allclose(
        to.scan(phase_diagram.predict, grid).value[:, 0], expected, atol=1e-6
    )
    # A lost student keeps R² = (48η² + 2δ)/(2N (δ − 4η + 24η²)) by chance, which is below 5/N here.
    measured = phase_diagram.simulate(grid, t_max=120).isel(drift=0)
    assert_mean(measured.transpose("replica", "eta"), expected, 5 / phase_diagram.N / 2)
