"""What the experiments on training sets and on held-out images claim."""

import sys
from pathlib import Path

import numpy as np
from problems import assert_mean
from test_claims import in_standard_errors

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import digit_classes, digits, overfitting


def test_a_small_set_is_overfitted_and_a_large_one_meets_the_on_line_theory():
    def run(ratio, times):
        return overfitting.trainer(ratio, 200, replicas=16, seed=0).fit(times[-1], times=times)

    small = run(1, [10, 300]).simulation
    assert in_standard_errors(small.eps_g[:, 1] - small.eps_g[:, 0]) > 4
    assert small.eps_train[:, 1].mean() < 0.005
    theory = run(None, [10]).theory.eps_g
    medium, large = (run(ratio, [10]).simulation for ratio in (4, 256))
    assert in_standard_errors(small.eps_g[:, 0] - medium.eps_g[:, 0]) > 4
    assert in_standard_errors(medium.eps_g[:, 0] - large.eps_g[:, 0]) > 4
    assert_mean(large.eps_g, theory)
    assert_mean(large.eps_train, overfitting.on_flipped_labels(theory))


def test_the_digits_are_learnt_by_heart_while_the_held_out_loss_rises():
    found = digit_classes.train(np.array([16, 256]), replicas=4, seed=0).simulation
    assert not found.class_error_train[:, 1].any()
    assert ((found.class_error_test > 0.02) & (found.class_error_test < 0.06)).all()
    assert in_standard_errors(found.log_loss_test[:, 1] - found.log_loss_test[:, 0]) > 4
    assert (found.log_loss_train.diff("t") < 0).all()


def test_digits_are_easier_than_their_gaussians_at_first_and_later_only_where_trained_on():
    (images, held_out), _ = digits.load()
    teacher, times = to.Teacher(64), [1, 2, 4, 8, 2560, 3072, 3584, 4096]
    gaussian, real = (
        digits.trainer(inputs, teacher, replicas=32, seed=0).fit(4096, times=times)
        for inputs in (
            to.GaussianInputs(np.cov(images.T, bias=True)),
            to.Data(images, test=held_out),
        )
    )
    theory = gaussian.theory.eps_g
    # At N = 64 the Gaussian runs are near their theory, but need not be within its errors.
    assert abs((gaussian.simulation.eps_g / theory).mean() - 1) < 0.1
    test, train = (real.simulation[name] / theory for name in ("eps_test", "eps_train"))
    assert in_standard_errors(1 - test[:, :4].mean("t")) > 4
    assert in_standard_errors(test[:, 4:].mean("t") - test[:, :4].mean("t")) > 4
    assert in_standard_errors(train[:, :4].mean("t") - train[:, 4:].mean("t")) > 4
