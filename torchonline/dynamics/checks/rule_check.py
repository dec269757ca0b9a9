"""Tries a rule on a batch of made-up examples, and makes a `Lesson` of it if it passes."""

import inspect
import math
import numbers
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support import arguments
from ..._support.matching import MatchTensors
from ..._support.torch_internals import tree_map, tree_map_only
from ...rules import EpisodeRule, Rule, StatefulRule, WeightRule
from ...rules.base import AnyRule
from ...rules.signals import RuleError
from ...rules.wrappers import innermost
from ..example import (
    GIVE_A_READOUT,
    GIVE_A_STATE,
    SHAPE_OF,
    Answer,
    Dealer,
    Draw,
    Example,
    MissingOverlaps,
    Update,
    as_update,
    ask,
    build_signals,
)
from ..lesson import Lesson, initial_memory
from ..network import Network
from ..recording import Recorder
from ..task import Task
from . import samples
from .purity import PurityCheck, are_same, first_read, is_finite

LONGEST_EPISODE, MOST_SLOW_VARIABLES = 64, 10_000
_KEEP_THE_EPISODE = (
    "An EpisodeRule answers each example of its episode. After a sum over the episode, axis -2, "
    "pass keepdim=True and widen with .expand_as(s.field)."
)
_KEEPDIM = "After a sum over the last axis pass keepdim=True, and widen with .expand_as(s.field)."
_OVER_THE_BATCH = (
    "The rule reduces over the batch: one replica's answer depends on the others. Work on the last "
    "axis alone, as in .sum(-1, keepdim=True) or .norm(dim=-1, keepdim=True) for .sum() or "
    ".norm(), and index with [..., i]."
)
_STALE = (
    "which keeps its starting value until the fit ends. If that value is meant, take a copy with "
    ".clone() beforehand."
)
_INSTEAD_OF_STALE = {
    ".weight": "Read s.field, s.Q or s.R, or write a WeightRule.",
    ".readout": "Read s.readout or s.respond.",
    ".head": "Read s.readout, s.respond or s.backward.",
    ".examples_seen": "Read s.t.",
}


def check_lesson(
    student: Network,
    task: Task,
    rule: Any,
    weight: Tensor,
    moving_tensors: Mapping[str, Tensor],
    t: float = 0.0,
    earlier: Lesson | None = None,
    readouts_differ: bool = False,
) -> Lesson:
    """Refuse a rule that would give a wrong curve. `weight` and `t` are where the run starts.

    `moving_tensors` are the modules' own, which a fit keeps out of date until it ends.
    A rule that makes the same calls as in the `earlier` lesson keeps its checks and its trace.
    `readouts_differ` says that each replica has its own, so that the module's is not theirs.
    """
    if not isinstance(rule, Rule | StatefulRule | WeightRule):
        hint = f" Did you mean {rule.__name__}(...)?" if isinstance(rule, type) else ""
        if inspect.isfunction(rule):
            hint = " Make that function the modulation method of a subclass of Rule."
        raise TypeError(
            f"rule must be an instance of Rule, StatefulRule or WeightRule, got {rule!r}.{hint}"
        )
    for name, value in getattr(rule, "__dict__", {}).items():
        if isinstance(value, float) and math.isnan(value):
            raise RuleError(f"The rule's parameter {name} is NaN; give it a number.")
    _check_methods(rule)
    start = weight, moving_tensors, t, readouts_differ
    if earlier is not None and earlier.rule is rule:
        with suppress(Exception):  # the whole check then finds the cause, and names it
            if lesson := _RuleCheck(student, task, rule, earlier).run(*start):
                return lesson
    lesson = _RuleCheck(student, task, rule).run(*start)
    assert lesson is not None
    return lesson


def is_unchanged(lesson: Lesson) -> bool:
    """Whether the rule still computes what it did when it was checked."""
    try:
        check = _RuleCheck(lesson.student, lesson.task, lesson.rule, lesson)
        if check.length != lesson.length or not check.slow.equal(lesson.initial_state):
            return False
        return _is_same(lesson, check.record(lesson.sample, lesson.sample_memory))
    except RuleError:  # it asks for signals or random numbers that it did not need before
        return False


class _RecordedCall(NamedTuple):
    recorder: Recorder
    answer: Answer
    update: Update
    draws: tuple[Draw, ...]
    names: dict[str, Any]  # of the signals and the state that the rule was given


def _is_same(lesson: Lesson, call: _RecordedCall) -> bool:
    return (
        call.draws == lesson.draws
        and call.recorder.calls(call.answer) == lesson.recording.calls
        and are_same(call.update, lesson.sample_update)
    )


def _shapes(example: Example) -> list[Any]:
    return [_shape(part) for part in vars(example).values()]


def _check_methods(rule: AnyRule) -> None:
    if isinstance(rule, WeightRule) and hasattr(rule, "shrinkage"):
        raise RuleError("A WeightRule has no shrinkage; add −λ · weight / N to its change instead.")
    if isinstance(rule, WeightRule) and callable(getattr(rule, "mixing", None)):
        raise RuleError("A WeightRule has no mixing; add A @ weight / N to its change instead.")
    if not isinstance(rule, Rule) and callable(getattr(rule, "state_change", None)):
        raise RuleError(
            "Only a Rule has a state_change. This rule returns its next state itself, so add "
            "g / s.N to the state there."
        )
    names = ["readout_change"] if isinstance(rule, WeightRule) else ["shrinkage", "mixing"]
    names += ["readout_change", "initial_state", "state_change"] * isinstance(rule, Rule)
    for name in (name for name in {*names, "readout_change"} if not callable(getattr(rule, name))):
        raise RuleError(
            f"The rule's {name} must be a method, `def {name}(self, ...)`; give the number another "
            f"name{', or wrap the rule in WeightDecay' * (name == 'shrinkage')}."
        )


def _episode_length(rule: AnyRule) -> int | None:
    if not isinstance(rule := innermost(rule), EpisodeRule):
        return None
    length = getattr(rule, "length", None)
    is_whole = isinstance(length, numbers.Integral) and not isinstance(length, bool)
    if not (is_whole and 1 <= int(length) <= LONGEST_EPISODE):  # type: ignore[arg-type]
        raise RuleError(
            f"An EpisodeRule needs an attribute length, a whole number from 1 to "
            f"{LONGEST_EPISODE}; got {length!r}."
        )
    return int(length)  # type: ignore[arg-type]


def _slow_variables(rule: AnyRule, student: Network) -> Tensor:
    """The checked answer of a `Rule`'s `initial_state`. It is empty if there is none."""
    given = rule.initial_state(student.units) if isinstance(rule, Rule) else None
    if given is None:
        inner = innermost(rule)
        if isinstance(inner, Rule) and type(inner).state_change is not Rule.state_change:
            raise RuleError(f"The rule has a state_change, but no state. {GIVE_A_STATE}")
        return torch.empty(0, dtype=torch.float64, device=student.device)
    state = np.atleast_1d(arguments.array("What the rule's initial_state returned", given))
    if state.ndim != 1 or not 0 < len(state) <= MOST_SLOW_VARIABLES:
        raise RuleError(
            f"A Rule's initial_state must return a 1-D tensor of 1 to {MOST_SLOW_VARIABLES:,} "
            f"numbers, or None; got the shape {list(state.shape)}. Join its parts with torch.cat."
        )
    return torch.tensor(state, dtype=torch.float64, device=student.device)


class _EndlessDealer(Dealer):
    """A dealer for the first call, which makes up as many random numbers as are asked for."""

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        self._generator = np.random.default_rng(0)  # not torch's, which the guard watches
        self.dealt: dict[Draw, Tensor] = {}

    def _columns(self, draw: Draw) -> Tensor:
        if draw not in self.dealt:
            is_normal, field = draw.kind == "normal", self._example.field
            method = self._generator.standard_normal if is_normal else self._generator.random
            self.dealt[draw] = torch.from_numpy(method((*field.shape[:-1], draw.width))).to(field)
        return self.dealt[draw].clone()

    def all_of(self, kind: str) -> Tensor:
        """The normals or the uniforms that were dealt, side by side."""
        parts = [values for draw, values in self.dealt.items() if draw.kind == kind]
        return torch.cat([self._example.field[..., :0], *parts], -1)


class _RuleCheck:
    """Calls one rule several times, and gathers what its `Lesson` has to know.

    With an `earlier` lesson it only shows that the rule makes the calls that were checked then.
    """

    def __init__(
        self, student: Network, task: Task, rule: AnyRule, earlier: Lesson | None = None
    ) -> None:
        self.student, self.task, self.rule, self.earlier = student, task, rule, earlier
        self.length, self.slow = _episode_length(rule), _slow_variables(rule, student)
        self.needs_matching = earlier is not None and earlier.needs_matching
        self.reads: list[str] = []
        self.purity = PurityCheck(
            rule,
            who="The rule",
            reads="a signal",
            error=RuleError,
            instead_of_drawing=(
                "Draw with s.randn(width) or s.rand(width), which follow the trainer's seed."
            ),
            instead_of_counting=(
                "In place of a counter read s.t, keep a memory in a StatefulRule, and draw with "
                "s.randn or s.rand."
            ),
            mixes_the_batch=_OVER_THE_BATCH,
        )

    def run(
        self, weight: Tensor, moving_tensors: Mapping[str, Tensor], t: float, readouts_differ: bool
    ) -> Lesson | None:
        """The lesson, or None if the rule is not known to do what it did in the earlier one."""
        example, earlier = self.sample(), self.earlier
        weights = weight.expand(len(example.field), -1, -1)
        state = initial_memory(self.rule, weights if example.weight is None else example.weight)
        if earlier is None:
            example, first = self.first_call(example, state)
            self.check_shapes(example, state, first)
            trains_readout, memory = first.readout_change is not None, first.memory
        else:
            example = samples.with_added_parts(example, earlier.sample)
            if _shapes(example) != _shapes(earlier.sample):
                return None
            trains_readout, memory = earlier.trains_readout, None
            if state is not None or earlier.sample_memory is not None:
                self.check_shapes(example, state, first := self.call(example, state))
                memory = first.memory
        if arguments.is_finite_tensor(weight):
            self.check_finite(
                samples.at_start(example, self.student, self.task, weight, self.slow, t), state
            )

        # After one step the state differs between the rows too.
        if memory is not None and not trains_readout:
            # Checkpoints hold the state after a step with the student's own readout.
            memory = self.call(samples.with_own_scalars(example, self.student), state).memory
        state = memory.double() if isinstance(self.rule, StatefulRule) else memory
        call, sources = self.record(example, state), _record_sources(self.task)
        fixed = () if trains_readout or readouts_differ else (".readout", ".head")
        stale = {key: x for key, x in moving_tensors.items() if self.own_part(key) not in fixed}
        self.refuse_stale_reads(stale, call.recorder, sources)
        if earlier is None:
            recording = call.recorder.finish(call.answer, call.names)
            self.check_pure(example, state, call)
        elif _is_same(earlier, call) and not call.recorder.has_missed_calls(len(example.field)):
            recording = earlier.recording
        else:
            return None
        return Lesson(
            student=self.student,
            task=self.task,
            rule=self.rule,
            draws=call.draws,
            reads=frozenset(self.reads),
            needs_matching=self.needs_matching,
            sample=example,
            sample_memory=state,
            sample_update=call.update,
            recording=recording,
            sources=tuple(part.finish(()) for part in sources.values()),
            initial_state=self.slow,
            trains_readout=trains_readout,
            length=self.length,
        )

    def own_part(self, name: str) -> str:
        """The part of the student that has the tensor of this name, such as ".head"."""
        return name.removeprefix(self.student.title).partition(".head.")[0] or ".head"

    def sample(self, spread: float = 1.0) -> Example:
        return samples.sample_example(
            self.student, self.task, self.rule, self.slow, self.length, spread
        )

    def record(self, example: Example, state: Any) -> _RecordedCall:
        state = tree_map_only(Tensor, torch.clone, state)
        recorder = Recorder((vars(example), state))
        signals = build_signals(self.student, self.task, example, dealer := Dealer(example))
        with self.matching(example), recorder:
            answer = ask(self.rule, example, signals, state)
        self.reads = [name for name in vars(signals) if not name.startswith("_")]
        names = {f"s.{name}": value for name, value in vars(signals).items()} | {"state": state}
        update = as_update(answer, example, self.student.readout_size)
        return _RecordedCall(recorder, answer, update, tuple(dealer.draws), names)

    def matching(self, example: Example) -> AbstractContextManager:
        return MatchTensors(example.field) if self.needs_matching else nullcontext()

    def call(self, example: Example, state: Any, dealer: Dealer | None = None) -> Answer:
        signals = build_signals(self.student, self.task, example, dealer or Dealer(example))
        return self.ask(example, signals, state)

    def ask(self, example: Example, signals: Any, state: Any) -> Answer:
        with self.matching(example):
            return ask(self.rule, example, signals, tree_map_only(Tensor, torch.clone, state))

    def first_call(self, example: Example, state: Any) -> tuple[Example, Answer]:
        """Watch what the rule does, and find out how many random numbers it takes."""
        dealer = _EndlessDealer(example)
        try:
            with self.purity.watching((vars(example), state), len(example.field)):
                answer = self.call(example, state, dealer)
        except MissingOverlaps:
            return self.first_call(samples.with_overlaps_of_units(example), state)
        except (RuntimeError, IndexError) as error:
            if not self.needs_matching:
                self.needs_matching = True
                return self.first_call(example, state)
            hint = _KEEPDIM if "size" in str(error) and "index" not in str(error) else ""
            if "target tensor" in str(error):  # one of torch's losses for class numbers
                hint = "Targets are vectors. For class numbers, write target.argmax(-1)."
            raise RuleError(
                f"The rule fails on a batch of {len(example.field)} made-up examples, with times "
                "from 0.05 to 150, where s.field has "
                f"the shape {list(example.field.shape)}: {error}\n{hint}".rstrip()
            ) from error
        example = replace(
            example, normals=dealer.all_of("normal"), uniforms=dealer.all_of("uniform")
        )
        return example, answer

    def check_shapes(self, example: Example, state: Any, answer: Answer) -> None:
        what, like = ("f", "s.field") if example.weight is None else ("a change", "weight")
        field = list(example.field.shape)
        shape = field if example.weight is None else list(example.weight.shape)
        hint = _KEEPDIM if self.length is None else _KEEP_THE_EPISODE
        if answer.change is None:
            raise RuleError(f"The rule returned None in place of {what}. Is a `return` missing?")
        if _shape(answer.change) != shape:
            raise RuleError(
                f"The rule must return {what} as a tensor with the shape of {like}, here {shape}; "
                f"got {_shape(answer.change)}. {hint}"
            )
        shrinkage = answer.shrinkage
        if shrinkage is None:
            raise RuleError("The rule's shrinkage returned None. Is a `return` missing?")
        allowed: list[list[int]] = [[], [1], field[-1:], [*field[:-1], 1], field]
        if not isinstance(shrinkage, numbers.Real) and _shape(shrinkage) not in allowed:
            raise RuleError(
                f"The rule's shrinkage must be a number, or a tensor of the shape {allowed[3]} or "
                f"{field}; got {_shape(shrinkage)}. {hint}"
            )
        if answer.readout_change is not None and self.student.readout is None:
            raise RuleError(
                "The rule trains a readout, through readout_change or readout_eta, but the student "
                f"has none. {GIVE_A_READOUT}"
            )
        shapes = {
            "readout_change": [[*field[:-1], self.student.readout_size]],
            "state_change": [[*field[:-1], len(self.slow)]],
            "mixing": [[*field, field[-1]], [field[-1]] * 2],
        }
        for method, allowed in shapes.items():
            if (found := getattr(answer, method)) is not None and _shape(found) not in allowed:
                raise RuleError(
                    f"The rule's {method} must return a tensor with the shape of "
                    f"{SHAPE_OF[method]}, here {allowed[0]}; got {_shape(found)}. {hint}"
                )
        if isinstance(self.rule, StatefulRule) and _shape(answer.memory) != _shape(state):
            raise RuleError(
                f"The rule must return a state of the shape that it was given, {_shape(state)}; "
                f"got {_shape(answer.memory)}. {_KEEPDIM}"
            )

    def check_finite(self, example: Example, state: Any) -> None:
        for name, part in self.call(example, state)._asdict().items():
            if not is_finite(part):
                assert example.t is not None and example.Q is not None
                raise RuleError(
                    f"The rule returns NaN or infinity (in its {name.replace('memory', 'state')}) "
                    f"at the start of the run, where t = {example.t.min():g} and "
                    f"Q = {example.Q.min():g}. Guard divisions, roots and logarithms with clamp or "
                    "torch.where, as in 1 / s.t.clamp(min=1)."
                )

    def check_pure(self, example: Example, state: Any, last: _RecordedCall) -> None:
        def call_without_writes() -> Answer:
            signals = build_signals(self.student, self.task, example, Dealer(example))
            tensors = (name for name in self.reads if name not in ("N", "backward"))
            read = {f"s.{name}": getattr(signals, name) for name in tensors}
            if example.weight is not None and example.x is not None:
                read |= {"weight": example.weight, "x": example.x}
            with self.purity.refusing_writes(read):
                return self.ask(example, signals, state)

        # Reading the signals first deals their noise first, so the rule's own draws may differ.
        answer, has_own_draws = last.answer, any(x.purpose == "rule" for x in last.draws)
        self.purity.check_repeatable(call_without_writes, None if has_own_draws else answer)
        other = self.sample(spread=3)
        parts = {name: part for name, part in vars(example).items() if part is not None}
        self.purity.check_rows_apart(
            lambda inputs: self.call(Example(**inputs[0]), inputs[1]),
            (parts, state),
            (vars(other), tree_map(lambda _: None, state)),
            answer,
            len(example.field),
        )

    def refuse_stale_reads(
        self, stale: Mapping[str, Tensor], of_rule: Recorder, sources: Mapping[str, Recorder]
    ) -> None:
        if name := first_read(of_rule, self.rule, stale):
            fix = _INSTEAD_OF_STALE.get(self.own_part(name), "")
            raise RuleError(f"The rule, or an activation, reads {name}, {_STALE} {fix}".rstrip())
        for who, recorder in sources.items():
            if name := first_read(recorder, self.task.inputs.sampler, stale):
                raise ValueError(f"{who} reads {name}, {_STALE}")


def _record_sources(task: Task) -> dict[str, Recorder]:
    """Records the user's code that makes inputs and labels. The keys name it in messages."""
    if task.inputs.sampler is None and task.custom_teacher is None:
        return {}
    with Recorder() as of_inputs:
        x = task.inputs.sample(2, torch.Generator(task.device).manual_seed(0))
    sources = {"The function given as inputs": of_inputs}
    if task.custom_teacher is not None:
        with Recorder(x) as sources["The teacher's own code"]:
            task.custom_labels(x)
    return sources


def _shape(value: Any) -> Any:
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
