"""Results of several learners, from numbers that say where they belong."""

import zlib

import numpy as np

from torchonline.results.datasets import to_dataset
from torchonline.results.result import Result

TIMES = np.linspace(0, 4, 9)
SCATTER = np.array([-0.01, 0.0, 0.01])  # of three replicas
BIAS = 0.005  # of their mean against the theory


def curve(*names):
    """The theory of a variable, which differs for every learner."""
    return 0.1 + np.exp(-TIMES * (0.2 + zlib.crc32(repr(names).encode()) / 2**32))


def made_up(learners, observe=("m",), vote=True):
    """The simulation's and the theory's values, and the settings. The first learner is averaged."""
    theory = {}
    for name in ("eps_g", "R_J", "Q", "R", "eps_average"):
        each = [curve(name, learner) for learner in learners]
        theory[name] = np.stack(each, 1) if learners else curve(name)
    settings = {"replicas": len(SCATTER), "watch": [], "engine": "overlap", "backend": "torch"}
    if learners:
        theory["eps_average"][:, 1:] = np.nan
        pairs = [[curve(*sorted([a, b])) / 1.1 for b in learners] for a in learners]
        theory["cosine_between"] = np.moveaxis(pairs, -1, 0)
        settings["learners"] = list(learners)
    if observe:
        settings["observe"] = list(observe)
    theory |= {name: curve(name) for name in (*("eps_vote", "eps_mean") * vote, *observe)}
    simulation = {name: np.stack([v + BIAS + s for s in SCATTER], 1) for name, v in theory.items()}
    return simulation, theory, settings


def result_of(simulation, theory, settings):
    labels = TIMES, settings["watch"], settings.get("learners", ())
    predicted = to_dataset(theory, *labels).assign_attrs(method="analytic", error_estimate=0.0)
    measured = to_dataset(simulation, *labels)
    return Result(measured, predicted, None, "overlap", "torch", 0, None, [settings])


def drawn(ax):
    """The means that each entry of the legend stands for."""
    return {bars.get_label(): bars[0].get_ydata().astype(float) for bars in ax.containers}
