"""An array counts by its numbers alone, and a masked entry is no number."""

import numpy as np
import pytest
import torch

import torchonline as to


def trainer(eta=1.0, **options):
    student, teacher = to.Student(3), to.Teacher(3)
    return to.Trainer(student, teacher, to.Hebbian(eta), backend="torch", theory=None, **options)


ROW, TABLE = [0.1, 0.2, 0.3], [[1.0, 0.0, 0.0], [0.0, 2.0, 0.0], [0.0, 0.0, 3.0]]
TAKERS = {
    "variances": (ROW, to.GaussianInputs),
    "covariance": (TABLE, to.GaussianInputs),
    "means": (TABLE, lambda x: to.Clusters(x, ROW)),
    "rows of means": (TABLE, lambda x: to.Clusters(list(x), ROW)),
    "labels": (ROW, lambda x: to.Clusters(TABLE, x)),
    "priors": (ROW, lambda x: to.Clusters(TABLE, ROW, priors=x)),
    "listed numbers": (ROW, lambda x: to.Clusters(TABLE, ROW, variances=list(x))),
    "readout": (ROW, lambda x: to.Student(5, 3, activation="erf", readout=x)),
    "cosines": (ROW, lambda x: to.EnsembleTeachers(to.Teacher(9), 3, x)),
    "one number": (ROW, lambda x: to.Hebbian(x[-1])),
    "times": (ROW, lambda x: trainer().fit(1, times=x)),
    "starts": (TABLE, lambda x: trainer(replicas=3, starts=x)),
    "grid": (ROW, lambda x: to.sweep(trainer, {"eta": x[-1:]}, t_max=1, times=2)),
}


@pytest.mark.parametrize("name", TAKERS)
def test_a_masked_entry_is_refused_and_an_empty_mask_is_not(name):
    numbers, take = TAKERS[name]
    array = np.ma.array(numbers, mask=False)
    take(array)
    array[(-1,) * array.ndim] = np.ma.masked
    with pytest.raises(ValueError, match="no masked entries, got 1"):
        take(array)


def test_an_imaginary_part_is_not_dropped():
    with pytest.raises(TypeError, match="real numbers"):
        trainer(replicas=3, starts=np.array(TABLE) * 1j + 1)


def test_a_covariance_is_the_same_in_every_container():
    data = torch.randn(10, 40)
    turn = torch.linalg.qr(torch.randn(40, 40))[0]
    singular = torch.linalg.eigvalsh(data.T @ data / 10)
    two_levels = turn * torch.tensor([1.0, 3.0]).repeat(20) @ turn.T
    assert singular.min() < -1e-9
    for given, levels in ((singular, singular.clamp(min=0).unique()), (two_levels, [1, 3])):
        for form in (given, given.numpy().astype(">f4"), given.double(), given.tolist()):
            found = to.GaussianInputs(form).variances.unique()
            np.testing.assert_allclose(found, levels, rtol=1e-5)
