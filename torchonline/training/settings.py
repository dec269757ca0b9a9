"""What a fit was asked to do: in words for people, and in numbers to tell two fits apart."""

import dataclasses
import functools
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.torch_internals import tree_leaves, tree_map_only
from ..dynamics.checks import CheckedRule
from ..dynamics.law import Example
from ..dynamics.problem import Network
from ..models.activations import activate

_TIMES_TRIED = 4096


def in_words(value: Any, depth: int = 0) -> str:
    """Like `repr`, but the same in every process: it never holds an address."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return repr(value.tolist()) if np.prod(value.shape) <= 16 else f"array{list(value.shape)}"
    if value is None or isinstance(value, str | int | float | torch.dtype):
        return repr(value)
    if inspect.isroutine(value) or isinstance(value, type):
        return value.__name__
    name = type(value).__name__
    if depth > 4:
        return name
    if isinstance(value, functools.partial):
        value, name = [value.func, *value.args, value.keywords], "partial"
    if isinstance(value, list | tuple):
        return f"[{', '.join(in_words(part, depth + 1) for part in value)}]"
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(value):
        parts = {part.name: getattr(value, part.name, None) for part in dataclasses.fields(value)}
    public = (
        f"{k}={in_words(v, depth + 1)}" for k, v in parts.items() if not str(k).startswith("_")
    )
    return f"{name}({', '.join(public)})"


def _network(name: str, network: Network) -> dict[str, Any]:
    activation = network.activation
    return {
        f"{name}.units": network.units,
        f"{name}.activation": activation if isinstance(activation, str) else in_words(activation),
        f"{name}.readout": None if network.readout is None else network.readout.tolist(),
        f"{name}.noise_var": network.noise_var,
    }


def describe_problem(rule: CheckedRule) -> dict[str, Any]:
    """Plain values that JSON can hold."""
    problem = rule.problem
    return {
        "rule": in_words(rule.rule),
        "in_features": problem.size,
        **_network("student", problem.student),
        "student.spherical": problem.spherical,
        **_network("teacher", problem.teacher),
        "teacher.flip_prob": problem.teacher.flip_prob,
        "teacher.count": problem.shown_count,
        "teacher.order": "random" if problem.random_order else "cyclic",
        **_mean_cosines(rule),
        "inputs": problem.inputs.kind,
        "watch": list(problem.watched),
        **{
            key: value
            for index, (network, _) in enumerate(problem.watched.values())
            for key, value in _network(f"watch[{index}]", network).items()
        },
        "dtype": str(problem.dtype),
        "device": problem.device.type,
    }


def _mean_cosines(rule: CheckedRule) -> dict[str, float]:
    problem = rule.problem
    if not problem.members:
        return {}
    rows, count = torch.nn.functional.normalize(problem.span.coordinates, dim=1), problem.members
    total = rows[problem.shown_rows].unflatten(0, (count, -1)).sum(0)
    cosines = {"teacher.cosine": (total * rows[problem.truth_rows]).sum(1).mean() / count}
    if count > 1:
        cosines["teacher.mutual_cosine"] = (total.square().sum(1).mean() - count) / (
            count**2 - count
        )
    return {name: round(float(value), 5) for name, value in cosines.items()}


def fingerprint(value: Tensor) -> Tensor:
    """A few projections. Unlike a hash they survive another machine's rounding."""
    flat = value.detach().flatten().double().nan_to_num(0, 0, 0)
    phases = torch.arange(len(flat), dtype=torch.float64, device=flat.device)
    waves = [flat @ torch.cos(step * phases + 1) for step in (0.0, 0.7, 1.9, 2.9)]
    return torch.stack([flat.norm(), *waves, flat.new_tensor(len(flat))]).cpu()


def same_fingerprint(a: Tensor, b: Tensor) -> bool:
    return bool(a[-1] == b[-1] and ((a - b).abs() <= 1e-6 * a[0]).all())


def rule_answers(rule: CheckedRule, example: Example, state: Any) -> Tensor:
    """All that the rule says now to these signals, in one vector."""
    update = rule(example, tree_map_only(Tensor, torch.clone, state))
    parts = (torch.as_tensor(part) for part in tree_leaves(update) if part is not None)
    return torch.cat([part.cpu().double().flatten() for part in parts])


def _answers_over_time(rule: CheckedRule) -> Tensor:
    """The sample, repeated at times a fraction of a percent apart, so that a schedule shows."""
    batch = len(rule.sample.field)
    numbers = sum(part.numel() for part in vars(rule.sample).values() if part is not None)
    repeats = max(1, min(_TIMES_TRIED // batch, 2**22 // numbers))

    def repeated(part: Tensor) -> Tensor:
        return torch.cat([part] * repeats) if part.shape[:1] == (batch,) else part

    signals, state = tree_map_only(Tensor, repeated, (vars(rule.sample), rule.sample_state))
    t = torch.logspace(
        -3.01, 7.01, batch * repeats, dtype=torch.float64, device=rule.problem.device
    )
    # Through tanh, so that large values at one end do not drown the rest.
    return rule_answers(rule, Example(**signals | {"t": t[:, None]}), state).tanh()


def fingerprints(rule: CheckedRule) -> dict[str, Tensor]:
    """What words leave out, under the name to use when it differs."""
    problem = rule.problem
    found = {
        "the teachers' weights": problem.teacher_rows,
        "the rule's answers": rule_answers(rule, rule.sample, rule.sample_state),
    }
    if "t" in rule.reads:
        found["the rule's answers over time"] = _answers_over_time(rule)
    networks = [problem.student, problem.teacher, *(pair[0] for pair in problem.watched.values())]
    fields = torch.linspace(-4.01, 4.02, 200, dtype=torch.float64, device=problem.device)
    if custom := [activate(n.activation, fields) for n in networks if callable(n.activation)]:
        found["the activations"] = torch.cat(custom)
    if not problem.inputs.gaussian_fields or problem.custom_teacher is not None:
        sample = problem.inputs.sample(4, torch.Generator(problem.device).manual_seed(0))
        found["the inputs"] = sample if problem.inputs.data is None else problem.inputs.data
        if problem.custom_teacher is not None:
            found["the teacher's answers"] = problem.custom_labels(sample)
    return {name: fingerprint(value) for name, value in found.items()}
