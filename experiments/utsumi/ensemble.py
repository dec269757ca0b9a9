"""The simulation of Utsumi, Miyoshi and Okada, which all of their figures share."""

import copy
from functools import cache

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike

import torchonline as to
from experiments.figure import Figure, Panel

N, R_B, TEST_SIZE = 2000, 0.7, 10_000
COUNT, MUTUAL_COSINE = 10, 0.49
COSINE_TOLERANCE = 0.001


@cache
def draw_teachers(count: int, mutual_cosine: float) -> to.EnsembleTeachers:
    """Sign-flip teachers, redrawn until their mean R_B and mean q are the ones asked for.

    A single draw misses R_B by about 0.03, which would move one curve against its neighbours by
    more than some of the effects that the figures show.
    """
    generator = torch.Generator().manual_seed(0)
    truth = to.Teacher(N, generator=generator)
    wanted = torch.tensor([R_B, mutual_cosine + (1 - mutual_cosine) / count])
    while True:
        teachers = to.EnsembleTeachers(
            truth, count, R_B, mutual_cosine, construction="sign_flip", generator=generator
        )
        length = truth.weight.norm()
        centre, direction = teachers.weight.mean(0)[0] / length, truth.weight[0] / length
        realised = torch.stack([centre @ direction, centre @ centre])
        if (realised - wanted).abs().max() < COSINE_TOLERANCE:
            return teachers


def train(
    figure: Figure,
    rule: to.Hebbian | to.PerceptronRule,
    times: ArrayLike,
    *,
    count: int = COUNT,
    mutual_cosine: float = MUTUAL_COSINE,
) -> to.Result:
    """A unit student, orthogonal to every teacher, learns from the members in turn."""
    teachers = copy.deepcopy(draw_teachers(count, mutual_cosine)).to(figure.device)
    student = to.Student(N, device=figure.device).initialize(teachers)
    folder = figure.folder / f"eta={rule.eta:g},K={count},q={mutual_cosine:g}"
    trainer = to.Trainer(student, teachers, rule, replicas=8, test_size=TEST_SIZE, log_dir=folder)
    return trainer.fit(float(np.max(times)), times=times)


def error_at_dip(figure: Figure, eta: float, count: int, mutual_cosine: float) -> xr.DataArray:
    """Each replica's error at the time of the theory's minimum.

    The lowest point of a noisy curve would be biased downwards.
    """
    ensemble = {"count": count, "mutual_cosine": mutual_cosine}
    dip = to.theory.utsumi.perceptron_minimum(eta=eta, cosine=R_B, **ensemble)
    result = train(figure, to.PerceptronRule(eta), np.linspace(0, dip.t, 21), **ensemble)
    return result.simulation.eps_test.isel(t=-1)


def lowest_error(eta: float, count: ArrayLike, mutual_cosine: ArrayLike) -> np.ndarray | float:
    return to.theory.utsumi.perceptron_minimum(
        eta=eta, count=count, cosine=R_B, mutual_cosine=mutual_cosine
    ).eps_g


def hebbian_limit(count: ArrayLike, mutual_cosine: ArrayLike) -> np.ndarray | float:
    utsumi = to.theory.utsumi
    cosine = utsumi.hebbian_steady_cosine(count=count, cosine=R_B, mutual_cosine=mutual_cosine)
    return utsumi.error_from_cosine(cosine)


def mark_one_member(panel: Panel, times: np.ndarray) -> None:
    """A member's own error, at which the perceptron rule ends."""
    panel.guide("one teacher's error", times[[0, -1]], to.theory.utsumi.error_from_cosine(R_B))
