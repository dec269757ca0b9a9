"""Every engine against the exact means of linear units at N = 20."""

import pytest
from problems import assert_mean, every_pair
from second_moments import CASES, TIMES, beside, errors

import torchonline as to


# Each case has kernels of its own. The torch back end has one step, which the last two cases cover.
@pytest.mark.parametrize("engine", ["overlap", "weights"])
@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "compiled") for name in CASES), ("all but batches", "torch"), ("all", "torch")],
)
def test_the_mean_error_is_that_of_the_recursion(name, engine, backend):
    modules, options = CASES[name].modules()
    options |= {"engine": engine, "backend": backend, "replicas": 6000, "seed": 1, "theory": None}
    simulation = to.Trainer(*modules, **options).fit(TIMES[-1], times=TIMES).simulation
    for measured, expected in beside(CASES[name], simulation, errors(CASES[name], TIMES)):
        assert_mean(measured, expected, floor=1e-12)


@every_pair
@pytest.mark.filterwarnings("ignore:No update takes place")
def test_short_fits_carry_on_the_batch_the_velocity_the_average_and_the_teacher(engine, backend):
    modules, options = CASES["all"].modules()
    options |= {"engine": engine, "backend": backend, "replicas": 4000, "seed": 2, "theory": None}
    trainer = to.Trainer(*modules, **options)
    for t in TIMES:
        simulation = trainer.fit(t, times=1).simulation
    for measured, expected in beside(CASES["all"], simulation, errors(CASES["all"], TIMES)):
        assert_mean(measured, expected, floor=1e-12)
