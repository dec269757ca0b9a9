"""Decides whether inputs of ±1 give fields near enough to Gaussian for the errors' formulas.

A field w·x has the fourth cumulant −2κ, with κ = Σ wᵢ⁴/(Σ wᵢ²)², which is 3/N for random weights.
Edgeworth's series makes an error wrong by about κ/4 of itself, and by more where an activation
weighs the tails. Weights of few different sizes also put the field on a lattice.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .._support.gaussian.adaptive import Unresolved
from .._support.gaussian.responses import mesh_for
from .layout import Role
from .model import Model
from .network import Network
from .task import Task
from .variables import BUILT_IN_ERROR, ERROR_SUFFIX, error_name

_MOST_BIAS = 0.025  # as a share of the error
_GAUSSIAN = "give Gaussian fields"
_Z = np.linspace(-12, 12, 481) + 0.01
_WAVE_NUMBERS = np.arange(5, 2**14, 0.5)  # past the peak that a Gaussian field has at 0

_grains: WeakKeyDictionary[Task, np.ndarray] = WeakKeyDictionary()


class WeightedNetwork(NamedTuple):
    """A network with its weights."""

    name: str
    network: Network
    weights: Tensor  # [units, N], or [replicas, units, N]
    grains: np.ndarray  # of each unit; 0 for rows that move, since random steps blur a lattice


def rows_of(model: Model, rows: Tensor, index: int, role: Role = Role.STUDENT) -> WeightedNetwork:
    """A learner's part of `rows`, which is `[replicas, rows, N]`."""
    learner = model.learners[index]
    own = rows[:, model.rows_of(index, role)]
    return WeightedNetwork(f"the {learner.title}", learner.student, own, np.zeros(learner.units))


def truth_of(model: Model, rows: Tensor) -> WeightedNetwork:
    task = model.task
    grain = grains(task)[task.truth_rows] * (model.teacher_factor is None)
    return WeightedNetwork("the teacher", task.teacher, model.true_weights(rows), grain)


def watched_of(task: Task) -> list[WeightedNetwork]:
    return [
        WeightedNetwork(f"watch[{name!r}]", network, task.teacher_weights[own], grains(task)[own])
        for name, (network, own) in task.watched.items()
    ]


def unknown_errors(model: Model, rows: Tensor) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Each error whose formula fails in some replica: its name, its index there, and the cause."""
    truth, watched = truth_of(model, rows), watched_of(model.task)
    for index, learner in enumerate(model.learners):
        student = rows_of(model, rows, index)
        place: tuple[int, ...] = (index,) if model.names else ()
        pairs = [("", place, student, truth)]
        pairs += [("_watch", (*place, k), student, other) for k, other in enumerate(watched)]
        if learner.averaging_rate is not None:
            pairs.append(("_average", place, rows_of(model, rows, index, Role.AVERAGE), truth))
        for function, (ending, entry, ours, theirs) in product(
            [BUILT_IN_ERROR, *model.errors], pairs
        ):
            # The built-in error between linear networks needs only the fields' covariances.
            is_own = function != BUILT_IN_ERROR
            is_exact = not is_own and is_affine(ours.network) and is_affine(theirs.network)
            if not is_exact and (cause := why_not_normal(ours, theirs, for_any_error=is_own)):
                found = [(ending, entry)]
                found += [("_vote", ()), ("_mean", ())] * (not ending and index in model.voters)
                for (end, at), suffix in product(found, ("", ERROR_SUFFIX)):
                    yield error_name(function, end) + suffix, at, cause


def why_not_normal(
    ours: WeightedNetwork,
    theirs: WeightedNetwork,
    least_angle: float = 1.0,
    for_any_error: bool = False,
) -> str | None:
    """Why the two networks' fields are not jointly Gaussian, or None if they nearly are.

    A lattice must be fine beside the angle between them, and beside `least_angle`. A head, and
    with `for_any_error` the error function, may combine any fields and jump anywhere.
    """
    is_any = for_any_error or ours.network.has_head or theirs.network.has_head
    (own, our_lengths), (aims, their_lengths) = (directions(x.weights) for x in (ours, theirs))
    sides = (theirs, aims, their_lengths), (ours, own, our_lengths)
    for side, unit_rows, lengths in sides:
        if _is_sparse(unit_rows, _weight_of_tails(side.network, lengths)):
            return f"too few weights of {side.name} matter for binary inputs to {_GAUSSIAN}"
    are_paired = not is_any and ours.network.readout is None and theirs.network.readout is None
    for unit, grain in enumerate(theirs.grains):
        aim, paired = aims[..., [unit], :], [unit] if are_paired else slice(None)
        rest, sines = directions(own[..., paired, :] - (own[..., paired, :] @ aim.mT) * aim)
        if _is_sparse(rest * (sines[..., None] > 1e-7)):  # less is the rounding of float32 weights
            return (
                f"{ours.name} differs from {theirs.name} in too few weights for binary inputs to "
                f"{_GAUSSIAN}"
            )
        if grain:
            angle = float(sines.where(our_lengths[..., paired] > 0, 1).nan_to_num(1).min())
            # At a lattice point the mistakes of two signs cancel, but not those of other jumps.
            if is_any or not all(side.network.curve.height_of_step for side in (ours, theirs)):
                angle = min(angle, 0.2)
            finest = 0.0 if is_any else min(_finest(x.network, lengths) for x, _, lengths in sides)
            if grain > _MOST_BIAS * max(min(angle, least_angle), finest) ** 2:
                return (
                    f"binary inputs put the fields of {theirs.name} on a lattice, whose steps of "
                    f"about {(12 * grain) ** 0.5:.1g} are too coarse to {_GAUSSIAN}"
                )
    return None


def directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at length 1 or 0, and their lengths. They are scaled first, against underflow."""
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-300)
    lengths = (rows := rows / scales).norm(dim=-1, keepdim=True)
    return rows.div_(lengths.clamp(min=1)), (lengths * scales)[..., 0]


def _is_sparse(unit_rows: Tensor, weight_of_tails: float = 3.0) -> bool:
    """Whether too few weights matter in any row. A replica that has diverged does not count."""
    kappa = float(unit_rows.square().square_().sum(-1).nan_to_num(0).max())
    return kappa * weight_of_tails / 12 > _MOST_BIAS


def is_affine(network: Network) -> bool:
    if not callable(network.activation):
        return network.activation == "linear"
    try:
        meshes = (network.curve.mesh(reach) for reach in (16.0, 2.0**16))
        return all(len(mesh.values) == 1 and mesh.degree <= 1 for mesh in meshes)
    except Unresolved:
        return False


def _weight_of_tails(network: Network, lengths: Tensor) -> float:
    """|⟨He₄ (g − ⟨g⟩)²⟩| over the variance of g, and at least the 3 of a jump at 0."""
    if isinstance(network.activation, str):
        return 3.0
    known, density = lengths.nan_to_num(1).cpu().numpy(), np.exp(-(_Z**2) / 2)
    with np.errstate(all="ignore"):
        values = _answers(network, np.outer([known.min(), known.max()], _Z))
        values -= values[:, [len(_Z) // 2]]
        masses = (values - (values @ density)[:, None] / density.sum()) ** 2 * density
        weights = abs(masses @ (_Z**4 - 6 * _Z**2 + 3)) / masses.sum(1)
    return float(np.nan_to_num(weights).max(initial=3))


def _answers(network: Network, fields: np.ndarray) -> np.ndarray:
    """A row for each row of `fields`, and for a head also for each output and direction.

    A head is tried along each field alone, and along all of them together.
    """
    if not network.has_head:
        return network.curve(fields)
    ways = np.r_[np.eye(network.units), np.ones((1, network.units))]
    given = torch.from_numpy(fields[..., None] * ways[:, None, None]).to(network.device)
    return network.respond(given).mT.flatten(0, -2).cpu().numpy()


def _finest(network: Network, lengths: Tensor) -> float:
    """The least angle over which the activation changes. A kink does not count."""
    if isinstance(network.activation, str):
        return 0.0 if network.activation == "sign" else np.inf
    length = max(float(lengths.nan_to_num(1, 1).max()), 1e-300)
    try:
        return min(mesh_for(network.curve, length).finest / (2 * length), 1e100)
    except Unresolved:
        return 0.0


def grains(task: Task) -> np.ndarray:
    """For each teacher's row, h²/12 if its field lies on a lattice of steps h, in its deviations.

    At the angle θ a lattice changes the error by the share h²/12θ². For any weights that is an
    integral over the returns of the field's characteristic function, ψ(k) = Π cos(k wᵢ).
    """
    if task not in _grains:
        _grains[task] = np.array([_grain(row) for row in directions(task.teacher_weights)[0]])
    return _grains[task]


def _grain(row: Tensor) -> float:
    sizes, counts = np.unique(row.abs().cpu().numpy(), return_counts=True)
    if not sizes.any():
        return 0.0
    order = np.argsort(-counts * sizes**2)
    k, psi = _WAVE_NUMBERS, np.ones(len(_WAVE_NUMBERS))
    for first in range(0, len(order), 16):
        part = order[first : first + 16]
        psi = psi * (abs(np.cos(k[:, None] * sizes[part])) ** counts[part]).prod(1)
        if not len(k := k[matters := psi > 1e-5]):
            return 0.0
        psi = psi[matters]
    return float((psi / k**2).sum()) / (2 * np.pi) ** 0.5
