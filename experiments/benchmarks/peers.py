"""The jobs of `throughput` as an expert would write them, on float32 weights: in Numba and in JAX.

Each function of `NUMBA` and `JAX` returns CPU seconds for one example and replica.
"""

import math
import time
from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numba
import numpy as np

jax.config.update("jax_platforms", "cpu")
REPLICAS = 16  # under JAX's vmap. Numba runs one replica after another.
# The rows of the teachers and of the student, and N.
SHAPES = {"perceptron": (10, 1, 2000), "DNP": (8, 8, 1000), "erf committee": (2, 4, 1000)}
compiled = numba.njit(fastmath=True)


def starting_weights(job: str) -> tuple[np.ndarray, np.ndarray]:
    (teachers, units, n), generator = SHAPES[job], np.random.default_rng(0)
    rows = generator.standard_normal((teachers + units, n), np.float32) / math.sqrt(n)
    if job == "perceptron":  # the members are one teacher with 15% of its signs flipped
        rows[:teachers] = rows[0] * generator.choice([-1, 1], (teachers, n), p=[0.15, 0.85])
    return rows[:teachers], rows[teachers:]


@compiled
def _draw(generator, x):
    for j in range(len(x)):
        x[j] = generator.standard_normal()


@compiled
def _dot(row, x):
    total = np.float32(0)
    for j in range(len(x)):
        total += row[j] * x[j]
    return total


@compiled
def _add(row, f, x):
    step = np.float32(f / len(x))
    for j in range(len(x)):
        row[j] += step * x[j]


@compiled
def numba_perceptron(generator, teachers, student, examples):
    x = np.empty_like(student[0])
    for example in range(examples):
        _draw(generator, x)
        label = 1.0 if _dot(teachers[example % len(teachers)], x) >= 0 else -1.0
        if label * _dot(student[0], x) <= 0:
            _add(student[0], 0.2 * label, x)


@compiled
def numba_dnp(generator, teacher, student, examples):
    x, noise = np.empty_like(student[0]), np.empty(len(student))
    for _ in range(examples):
        _draw(generator, x)
        change = 0.0
        for i in range(len(student)):
            error = _dot(teacher[i], x) - _dot(student[i], x)
            noise[i], baseline = generator.normal(0, 0.1), generator.normal(0, 0.1)
            change += 0.5 * ((error - noise[i]) ** 2 - (error - baseline) ** 2)
        for i in range(len(student)):
            _add(student[i], -0.05 / 0.01 * change * noise[i], x)


@compiled
def numba_committee(generator, teacher, student, examples):
    x, fields = np.empty_like(student[0]), np.empty(len(student))
    for _ in range(examples):
        _draw(generator, x)
        error = 0.0
        for i in range(len(teacher)):
            error += math.erf(_dot(teacher[i], x) / math.sqrt(2))
        for i in range(len(student)):
            fields[i] = _dot(student[i], x)
            error -= math.erf(fields[i] / math.sqrt(2))
        for i in range(len(student)):
            slope = math.sqrt(2 / math.pi) * math.exp(-(fields[i] ** 2) / 2)
            _add(student[i], 0.5 * error * slope, x)


# Each JAX rule gives f from the example's number, the fields, and two normals for each unit.


def jax_perceptron(example, y, u, _):
    label = jnp.where(y[example % len(y)] >= 0, 1.0, -1.0)
    return 0.2 * label * (label * u <= 0)


def jax_dnp(_, y, u, normals):
    noise = 0.1 * normals
    perturbed, baseline = jnp.square(y - u - noise).sum(1)
    return -0.05 / 0.01 * 0.5 * (perturbed - baseline) * noise[0]


def jax_committee(_, y, u, __):
    error = jax.lax.erf(y / math.sqrt(2)).sum() - jax.lax.erf(u / math.sqrt(2)).sum()
    return 0.5 * error * math.sqrt(2 / math.pi) * jnp.exp(-u * u / 2)


@cache
def jax_run(job: str, rule: Callable, examples: int) -> Callable[[], jax.Array]:
    """A function that trains `REPLICAS` students, with `scan` under `vmap`."""
    teachers, start = map(jnp.asarray, starting_weights(job))
    units, n = start.shape

    def run(key):
        def step(student, example):
            z = jax.random.normal(jax.random.fold_in(key, example), (n + 2 * units,))
            x, normals = z[:n], z[n:].reshape(2, units)
            f = rule(example, teachers @ x, student @ x, normals)
            return student + jnp.outer(f / n, x), None

        return jax.lax.scan(step, start, jnp.arange(examples))[0]

    keys = jax.random.split(jax.random.key(0), REPLICAS)
    return partial(jax.jit(jax.vmap(run)).lower(keys).compile(), keys)


def numba_seconds(job: str, loop: Callable, examples: int = 60_000) -> float:
    arguments = np.random.Generator(np.random.SFC64(0)), *starting_weights(job)
    loop(*arguments, 1)  # compiles
    began = time.process_time()
    loop(*arguments, examples)
    return (time.process_time() - began) / examples


def jax_seconds(job: str, rule: Callable, examples: int = 2000) -> float:
    """CPU time counts all of JAX's threads."""
    run, began = jax_run(job, rule, examples), time.process_time()
    run().block_until_ready()
    return (time.process_time() - began) / examples / REPLICAS


_LOOPS, _RULES = (
    (numba_perceptron, numba_dnp, numba_committee),
    (jax_perceptron, jax_dnp, jax_committee),
)
NUMBA = {job: partial(numba_seconds, job, x) for job, x in zip(SHAPES, _LOOPS, strict=True)}
JAX = {job: partial(jax_seconds, job, x) for job, x in zip(SHAPES, _RULES, strict=True)}
