"""One example: its fields, the signals that a rule reads of them, and the rule's answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support import arguments
from ..models.activations import activate
from ..rules import Signals, StatefulRule, WeightRule
from ..rules.base import AnyRule
from ..rules.signals import RuleError
from .network import Network
from .task import Task

GIVE_A_READOUT = "Make it with readout='sum', 'mean' or one number for each unit."
_NO_TEACHER = "but Clusters have no teacher for that oracle. Read s.target, s.field and s.Q."


@dataclass(frozen=True)
class Example:
    """A batch of examples, each tensor `[batch, width]`. What the rule never reads may be None."""

    field: Tensor  # of the moving rows
    fixed_field: Tensor  # of the fixed rows that the example shows, or its cluster's labels
    scalars: Tensor  # θ
    t: Tensor | None = None
    Q: Tensor | None = None  # each moving row's squared length
    R: Tensor | None = None  # the overlaps that make s.R
    normals: Tensor | None = None
    uniforms: Tensor | None = None
    label: Tensor | None = None  # a custom teacher's answer, before noise
    weight: Tensor | None = None  # [batch, units, N], for a WeightRule
    x: Tensor | None = None  # for a WeightRule
    fixed_scalars: Tensor | None = None  # the readout of a teacher that is itself a learner
    counts: Tensor | None = None  # the examples before it: in the student's life, and since t = 0


class Update(NamedTuple):
    """What one example changes. `model.py` has the equation that these go into."""

    change: Tensor  # f, or a WeightRule's change of the weights
    shrinkage: Tensor | float  # λ
    memory: Any  # the rule's next state
    scalar_change: Tensor | None  # g; None where θ stays
    shares: Tensor | None = None  # the entries of A, then δ/N where rows drift


class Draw(NamedTuple):
    """A run of columns in `Example.normals` or `Example.uniforms`."""

    kind: str  # "normal" or "uniform"
    purpose: str  # the noise of the "target" or of the "output", or the "rule"'s own
    start: int
    width: int


class Dealer:
    """Hands out an example's random numbers in the order in which they are asked for."""

    def __init__(self, example: Example) -> None:
        self._example = example
        self.draws: list[Draw] = []

    def deal(self, kind: str, width: int, purpose: str = "rule") -> Tensor:
        width = arguments.integer("The width of s.randn or s.rand", width)
        start = sum(draw.width for draw in self.draws if draw.kind == kind)
        self.draws.append(Draw(kind, purpose, start, width))
        return self._columns(self.draws[-1])

    def _columns(self, draw: Draw) -> Tensor:
        pool = self._example.normals if draw.kind == "normal" else self._example.uniforms
        if pool is None or pool.shape[-1] < draw.start + draw.width:
            raise RuleError("The rule must draw the same number of random values on every call.")
        return pool[..., draw.start : draw.start + draw.width].clone()  # the rule may write to it


def build_signals(student: Network, task: Task, example: Example, dealer: Dealer) -> Signals:
    """The `s` that a rule reads. Each signal is computed when it is first read."""
    student, teacher = student.with_scalars(example.scalars), task.teacher
    if task.has_tutor and example.fixed_scalars is not None:
        teacher = teacher.with_scalars(example.fixed_scalars)

    def noisy(network: Network, field: Tensor, purpose: str, label: Tensor | None = None) -> Tensor:
        deviation = network.noise_var**0.5
        if deviation and network.has_field_noise:
            field = field + deviation * dealer.deal("normal", network.units, purpose)
        answer = network.respond(field) if label is None else label
        if deviation and not network.has_field_noise:
            answer = answer + deviation * dealer.deal("normal", network.outputs, purpose)
        if network.flip_prob:
            flipped = dealer.deal("uniform", network.outputs, purpose) < network.flip_prob
            answer = torch.where(flipped, -answer, answer)
        return answer

    def target(_: Signals) -> Tensor:
        if task.is_labelled_by_clusters:
            return example.fixed_field
        return noisy(teacher, example.fixed_field, "target", example.label)

    def teacher_field(_: Signals) -> Tensor:
        if task.is_labelled_by_clusters:
            raise RuleError(f"The rule reads s.teacher_field, {_NO_TEACHER}")
        return example.fixed_field

    def overlap(_: Signals) -> Any:
        if task.inputs.mixture is not None:
            raise RuleError(f"The rule reads s.R or s.R_J, {_NO_TEACHER}")
        if not task.pairs_with(student):
            raise RuleError(
                f"The rule reads s.R or s.R_J, but the student's {student.units} units "
                f"do not pair up with the teacher's {task.truth_units}. "
                "Give both the same units, or read s.Q and s.teacher_field."
            )
        return example.R

    def cosine(signals: Signals) -> Tensor:
        overlap = signals.R  # first, since it is what says that the units do not pair up
        lengths = signals.Q.sqrt() * task.truth_lengths.to(example.field)
        return torch.where(lengths > 0, overlap / lengths, 0.0).clamp(-1, 1)

    def readout(_: Signals) -> Tensor:
        if student.readout is None:
            raise RuleError(f"The rule reads s.readout, but the student has none. {GIVE_A_READOUT}")
        return student.readout

    sources: dict[str, Callable[[Signals], Any]] = {
        "field": lambda _: example.field,
        "hidden": lambda _: activate(student.activation, example.field),
        "readout": readout,
        "output": lambda _: noisy(student, example.field, "output"),
        "target": target,
        "slope": lambda _: student.slope(example.field),
        "t": lambda _: example.t,
        "Q": lambda _: example.Q,
        "R": overlap,
        "R_J": cosine,
        "teacher_field": teacher_field,
    }
    return Signals(sources, dealer.deal, student.respond)


def ask(rule: AnyRule, example: Example, signals: Signals, memory: Any) -> Update:
    """The rule's answer to an example. This is the only place that calls a rule's methods."""
    shrinkage: Tensor | float = 0.0
    if isinstance(rule, WeightRule):
        assert example.weight is not None and example.x is not None
        change, memory = _pair("update", rule.update(example.weight, example.x, signals, memory))
    else:
        if isinstance(rule, StatefulRule):
            change, memory = _pair("step", rule.step(signals, memory))
        else:
            change = rule.modulation(signals)
        shrinkage = rule.shrinkage(signals)
    g = rule.readout_change(signals)
    if isinstance(g, Tensor):
        return Update(change, shrinkage, memory, g)
    if not (isinstance(g, int | float) and g == 0):
        raise RuleError(
            "The rule's readout_change must return a tensor with the shape of s.field, or 0 to "
            f"leave the readout alone; got {g!r}."
        )
    return Update(change, shrinkage, memory, None)


def _pair(method: str, answer: Any) -> tuple[Any, Any]:
    if not isinstance(answer, tuple) or len(answer) != 2:
        raise RuleError(
            f"The rule's {method} must return its answer and the next state as a pair, "
            f"got {type(answer).__name__}."
        )
    return answer
