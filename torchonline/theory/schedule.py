"""Finds where a rule changes abruptly in time, so that no step of the ODE passes over it."""

import numpy as np
import torch

from ..dynamics.state import State
from .averages.base import Setting
from .averages.sampler import Sampler

_EXAMPLES = 32


def find_breaks(setting: Setting, state: State, begin: float, end: float) -> list[float]:
    """The times at which the rule changes fastest: each jump, and the flanks of each pulse."""
    sampler = Sampler(setting)
    if "t" not in sampler.law.reads or end <= begin:
        return []
    units, teacher_units = len(state.scatter), sampler.setting.shown.shape[1]
    z = np.random.default_rng(0).standard_normal((_EXAMPLES, sampler.width))
    z[:, :units] *= np.geomspace(0.01, 3, _EXAMPLES)[:, None]
    examples = torch.from_numpy(z)
    # A student that some rule multiplies by its length or its overlap must not be zero here.
    coordinates = state.coordinates + (sampler.setting.fixed.mean(0) + 0.1) / 3
    state = State(coordinates, state.scatter, state.scalars + 0.1)

    def answers(times: np.ndarray) -> np.ndarray:
        t = torch.from_numpy(np.repeat(times, _EXAMPLES)[:, None])
        parts = examples.repeat(len(times), 1).tensor_split([units, units + teacher_units], 1)
        values = sampler.at_normals(t, state, *parts).transpose(0, 1).reshape(len(times), -1)
        return np.nan_to_num(values.numpy(), posinf=0, neginf=0)

    def change(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.abs(second - first).sum(1)

    # Even spacing in t and in log t, but never coarser than the finer of the two.
    span = end - begin
    early = np.geomspace(min(1e-3, span / 1e4), span / 25, 1500, endpoint=False)
    grid = begin + np.concatenate([[0], early, np.linspace(span / 25, span, 4000)])
    values = np.concatenate([answers(part) for part in np.array_split(grid, sampler.width)])
    changes = change(values[:-1], values[1:])
    rates = np.pad(changes / np.maximum(np.diff(grid), 1e-300), 1)
    peaks = (rates[1:-1] > 1.000001 * rates[:-2]) & (1.000001 * rates[1:-1] >= rates[2:])
    at = np.flatnonzero(peaks & (changes > 1e-8 * np.abs(values[1:]).sum(1)))
    if not len(at):
        return []
    low, high, at_low, at_high = grid[at], grid[at + 1], values[at], values[at + 1]
    for _ in range(50):
        middle = (low + high) / 2
        at_middle = answers(middle)
        left = change(at_low, at_middle) >= change(at_middle, at_high)
        low, high = np.where(left, low, middle), np.where(left, middle, high)
        at_low = np.where(left[:, None], at_low, at_middle)
        at_high = np.where(left[:, None], at_middle, at_high)
    return [float(t) for t in high if begin + 1e-12 * span < t < end - 1e-12 * span]
