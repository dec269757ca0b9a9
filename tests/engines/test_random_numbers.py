"""The counter-based generator, as the compiled overlap engine calls it."""

import numpy as np
import pytest
from problems import assert_mean, fit, single
from scipy import stats

import torchonline as to
from torchonline.compiler.code import Code
from torchonline.compiler.cpu import CpuKernel, aligned_zeros
from torchonline.compiler.lanes import I64, Array
from torchonline.engines.compiled.random_numbers import (
    BLOCK,
    DrawCounts,
    draw_kernel,
    replica_streams,
    scratch_length,
    sfc64,
)

GOLDEN, PAIRS = np.uint64(0x9E3779B97F4A7C15), 4
FOUR_SIGMA = 2 * stats.norm.sf(4)


def streams(seed, count):
    return replica_streams(seed, "overlap", count)


def draw(counters, freedom=50, pairs=PAIRS):
    """For each counter: 8 normals, χ² and 2 uniforms."""
    draws, blocks = DrawCounts(pairs, uniforms=2), []
    scratch = aligned_zeros(scratch_length(draws))
    for block in counters.reshape(-1, BLOCK):
        draw_kernel()(scratch, block, BLOCK, 0, *draws, freedom)
        blocks.append(scratch.reshape(-1, BLOCK)[: draws.total].T.copy())
    return np.concatenate(blocks)


def examples(count, seed=0, replica=0):
    return streams(seed, replica + 1)[replica] + np.arange(count, dtype=np.uint64) * GOLDEN


@pytest.fixture(scope="module")
def numbers():
    return draw(examples(2**20))


def test_moments(numbers):
    normals, powers = numbers[:, :8].ravel(), 1
    for expected in (0, 1, 0, 3, 0, 15):
        assert_mean(powers := powers * normals, expected)


@pytest.mark.parametrize("level", [-4.5, -4, -3, -1, 0.01, 2, 3.5, 4.5])
def test_tails(numbers, level):
    normals = numbers[:, :8].ravel()
    beyond = int((normals * np.sign(level) > abs(level)).sum())
    assert stats.binomtest(beyond, len(normals), stats.norm.sf(abs(level))).pvalue > FOUR_SIGMA


def test_distributions(numbers):
    assert stats.kstest(numbers[:, 0], "norm").pvalue > FOUR_SIGMA
    assert stats.kstest(numbers[:, PAIRS], "norm").pvalue > FOUR_SIGMA
    assert (
        stats.kstest(
            np.arctan2(numbers[:, 0], numbers[:, PAIRS]), "uniform", (-np.pi, 2 * np.pi)
        ).pvalue
        > FOUR_SIGMA
    )
    assert stats.kstest(numbers[:, 9], "uniform").pvalue > FOUR_SIGMA


@pytest.mark.parametrize("freedom", [1, 2, 3, 11, 2000, 10**6])
def test_chi_square(freedom):
    squares = draw(examples(2**18, seed=freedom), freedom)[:, 8]
    assert stats.kstest(squares, "chi2", (freedom,)).pvalue > FOUR_SIGMA
    assert_mean(squares, freedom)


def test_independence_across_positions_examples_replicas_and_seeds(numbers):
    count, used = 2**17, [0, 1, 2, 3, 4, 5, 6, 8, 9, 10]  # normal 7 becomes the χ²
    others = [examples(count, replica=1), examples(count, seed=1), examples(count, seed=2**32)]
    columns = np.hstack(
        [part[:, used] for part in (numbers[:count], numbers[1 : count + 1], *map(draw, others))]
    )
    assert_independent(columns)


def assert_independent(columns):
    centred, count = stats.zscore(columns), len(columns)
    for power in (1, 2):
        scores = np.corrcoef(centred.T**power)[np.triu_indices(columns.shape[1], 1)] * count**0.5
        assert stats.chi2.sf((scores**2).sum(), len(scores)) > FOUR_SIGMA
        assert np.abs(scores).max() < stats.norm.isf(FOUR_SIGMA / 2 / len(scores))


def test_many_normals_for_one_example_are_normal_and_independent():
    count, normals = 2**16, 23  # the next becomes the χ²
    numbers = draw(examples(count + BLOCK), pairs=12)[:, :normals]
    assert stats.kstest(numbers.ravel(), "norm").pvalue > FOUR_SIGMA
    assert_independent(np.hstack([numbers[:count], numbers[1 : count + 1]]))


def test_sfc64_is_numpys():
    def step(code: Code, words: Array):
        words = words.of(I64)
        words[4], words[0], words[1], words[2] = sfc64(*(words[j] for j in range(4)))
        words[3] += 1

    outside, kernel = np.random.SFC64(1), CpuKernel(step, unrolls=True)
    words = np.append(outside.state["state"]["state"], np.uint64(0))
    for expected in outside.random_raw(20):
        kernel(words)
        assert words[4] == expected


def test_the_weights_engines_inputs_are_independent_normals():
    def inputs(n, seed):
        """One Hebbian step of size N leaves ±x in a zero student."""
        student, teacher = single(n)
        fit(
            (student.initialize(teacher, Q=0), teacher),
            to.Hebbian(n),
            1 / n,
            1,
            engine="weights",
            seed=seed,
        )
        return student.weight.detach().double().numpy()[0]

    count = 2**20 + 3
    x, other = inputs(count, 0), inputs(count, 1)
    assert stats.kstest(x, "norm").pvalue > FOUR_SIGMA
    assert_mean(x**4, 3)
    assert_mean(x * other, 0)
    for values in (x, stats.zscore(x**2)):  # the correlation at every lag up to 2,000
        scores = np.fft.irfft(np.abs(np.fft.rfft(values[: 2**20])) ** 2)[1:2001] / 2**10
        assert np.abs(scores).max() < stats.norm.isf(FOUR_SIGMA / 2 / len(scores))


def test_neighbouring_replicas_at_one_example_are_normal():
    normals = draw(streams(0, 2**17))[:, 0]
    assert stats.kstest(normals, "norm").pvalue > FOUR_SIGMA
    assert_mean(normals[1:] * normals[:-1], 0)
