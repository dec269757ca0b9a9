"""Samples the single steps of a `StatefulRule`, of which the ODE has only the mean.

The ODE has the memory in its stationary law from the first example on. A run begins with the
rule's initial state, and takes other steps until it has forgotten that.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from torch import Tensor

from ...dynamics.measures import in_teachers_basis
from ...dynamics.model import Model
from ...dynamics.state import State, dot, squares
from ..averages.joint import JointProbe
from ..averages.memories import MemoryLaw
from ..averages.method import probes_of
from ..averages.probe import RuleProbe
from ..averages.runner import Parts
from ..averages.sequences import SequenceSource
from ..budget import WORK, Budget

_EXAMPLES = 2**11
_MOST = 0.05  # of a unit's distance from its teacher


def why_start_matters(model: Model, times: np.ndarray, states: State, memory: Tensor) -> str | None:
    """Why runs that begin with the replicas' `memory` leave the path `states` at once."""
    times = times[: len(states.scalars)]
    if all(x.memory_shape is None for x in model.lessons) or not np.isfinite(states[0].Q).all():
        return None
    states, teachers = in_teachers_basis(model, states)
    chains = MemoryChains(model, teachers, states[0])
    # A student that starts at zero soon forgets its first steps, which are large beside it.
    soon = states[np.searchsorted(times[:-1], times[0] + 1)]
    for probe in chains.probes:
        own = model.split_memory(memory)[probe.index].flatten(1).cpu().numpy()
        if not len(own := own[np.isfinite(own).all(1)]):
            continue
        shifts, powers = chains.effect_of_start(probe.index, times[0], states[0], own)
        gaps = np.fmax(*(_gaps(probe, state) for state in (states[0], soon)))
        if (shifts > _MOST * gaps).any() or (np.abs(powers) > 2 * _MOST * gaps**2).any():
            return (
                f"at N = {model.size:,} the steps that {probe.lesson.name} takes until it has "
                "forgotten its first state matter, which the ODE leaves out. Let initial_state "
                "give a usual value; theory='numeric' gives the ODE's solution all the same"
            )
    return None


def _gaps(probe: RuleProbe, state: State) -> np.ndarray:
    own = probe.facing(state)  # this aims `probe.distance` at any tutor
    return probe.distance.of_rows(own)


class MemoryChains:
    """Runs the rules that have a memory along chains of examples, at fixed overlaps."""

    def __init__(self, model: Model, teachers: np.ndarray, start: State) -> None:
        probes = probes_of(model, teachers, start, Budget(WORK))
        self.probes = [probe for probe in probes if probe.lesson.memory_shape is not None]
        self._model, self._source = model, SequenceSource(JointProbe(model, probes, teachers))
        self._law = MemoryLaw(self._source, _EXAMPLES, 0)

    def steps(self, index: int, t: float, state: State) -> tuple[np.ndarray, np.ndarray]:
        """One learner's response to its own rows, and each example's A − diag λ."""
        units, field_map = self._source.learners[index].units, self._source.field_map(state)
        answers = next(self._rounds(index, t, state, self._usual(index, t, state)))
        mixing = np.zeros((answers["change"][0].size, len(units), len(units)))
        if len(shares := answers["shares"]):
            mixing += shares.reshape(len(shares), -1).T.reshape(mixing.shape)
        if len(shrinkage := answers["shrinkage"]):
            mixing -= shrinkage.reshape(len(shrinkage), 1, -1).T * np.eye(len(units))
        response = self._source.moments_of_f(field_map, [answers], self._law.ring)[1]
        return response[:, units], mixing

    def effect_of_start(
        self, index: int, t: float, state: State, first: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How far the memories `first`, `[replicas, size]`, move each unit, and what they add to Q.

        Chains that begin with those are compared with stationary ones, on the same examples.
        """
        source, ring, model = self._source, self._law.ring, self._model
        field_map, (steps, chains) = source.field_map(state), ring.occasions.shape
        count, sums = -(-self._law.length(t, state, field_map) // steps), []
        for start in first[np.arange(chains) % len(first)].T, self._usual(index, t, state):
            rounds = islice(self._rounds(index, t, state, start), count)
            moments = (source.moments_of_f(field_map, [answers], ring) for answers in rounds)
            sums.append([np.sum(parts, 0) for parts in zip(*moments, strict=True)])
        drift, response, noise = ((a - b) * steps / model.size for a, b in zip(*sums, strict=True))
        across = dot(response @ source.joint.students(state).scatter, response).clip(0)
        variance = mean_variance(model)
        return variance * np.sqrt(squares(drift) + across), variance**2 * noise.diagonal()

    def _usual(self, index: int, t: float, state: State) -> np.ndarray:
        """A stationary memory for the start of each chain, `[size, chains]`."""
        sample = self._law.sample(t, state, self._source.field_map(state))
        return self._source.split(sample)[index][:, :: len(self._law.ring.occasions)]

    def _rounds(self, index: int, t: float, state: State, memory: np.ndarray) -> Iterator[Parts]:
        """The answers along the chains. In each round, one goes on from the end of another."""
        source, ring, learner = self._source, self._law.ring, self._source.learners[index]
        given = learner.inputs(t, state, source.fields(source.field_map(state), ring), ring)
        while True:
            yield (answers := learner.run(given, np.ascontiguousarray(memory, float)))
            memory = np.roll(answers["next_memory"][:, -1], 1, 1)


def mean_variance(model: Model) -> float:
    """The factor by which a covariance speeds up the averages of white inputs, roughly."""
    spectrum = model.inputs.spectrum
    return 1.0 if spectrum is None else float(spectrum.variances.mean())
