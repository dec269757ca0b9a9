"""Checks what users pass as `inputs`, or as labelled examples, and makes an `InputModel` of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._support import arguments
from .clusters import Clusters, mixture_of
from .covariance import GaussianInputs, spectrum_of
from .inputs import (
    BinaryInputs,
    ClusteredInputs,
    CorrelatedInputs,
    DataInputs,
    InputModel,
    ReusedInputs,
    SampledInputs,
    WhiteInputs,
)
from .sets import SET_ORDERS, Data, TrainingSet, checked_examples, rounded


def _refuse_other_inputs(inputs: Any, source: str) -> None:
    """Refuse `inputs` beside a `source` of labels that brings its own."""
    if not (isinstance(inputs, str) and inputs == "gaussian"):
        shown = repr(inputs) if isinstance(inputs, str) else f"a {type(inputs).__name__}"
        raise ValueError(
            f"{source} make their own inputs, so inputs= cannot be given with them; got {shown}. "
            "To drop a trainer's earlier inputs, pass inputs='gaussian' to fit."
        )


def _describe_data(
    name: str, parts: Sequence[Any], order: str, size: int, dtype: torch.dtype, device: torch.device
) -> DataInputs:
    """The `parts` x, y, test x and test y, checked as they are now. `name` is for messages."""
    names = name, "y", "test's x", "test's y"
    x, y, test_x, test_y = (
        part if part is None else rounded(own, part, dtype, device)
        for own, part in zip(names, checked_examples(parts, name), strict=True)
    )
    assert x is not None
    if x.shape[1] != size:
        raise ValueError(
            f"{name} must have the shape [P, N], one row of in_features={size} numbers for "
            f"each example; got {tuple(x.shape)}."
        )
    y, test_y = (part if part is None else part.double() for part in (y, test_y))
    order = arguments.choice("order", order, SET_ORDERS)
    sets: dict[str, Any] = {"data_labels": y, "test_data": test_x, "test_labels": test_y}
    return DataInputs(size, dtype, device, data=x, set_size=len(x), order=order, **sets)


def _bare_data(table: Any, size: int, dtype: torch.dtype, device: torch.device) -> DataInputs:
    """The inputs for a table that was not wrapped in `Data`, and may be meant as a covariance."""
    if arguments.shape(table) == (size,):
        raise ValueError(
            f"inputs must have the shape [P, N], with an example in each row; got ({size},). For "
            "variances, pass inputs=GaussianInputs(variances)."
        )
    found = _describe_data("inputs", (table, None, None, None), "random", size, dtype, device)
    rows = found.data
    assert rows is not None
    if len(rows) == size > 1 and (rows - rows.T).abs().max() <= 1e-5 * rows.abs().max():
        advice = (
            f"inputs is a square symmetric array, and is taken as {size} examples. If it is a "
            "covariance, pass inputs=GaussianInputs(array); if it is data, inputs=Data(array)."
        )
        return replace(found, advice=advice)
    return found


def describe_labelled_data(data: Data, inputs: Any, weight: Tensor) -> DataInputs:
    """The inputs and labels of `data`, for a student with this `weight`."""
    if data.y is None:
        raise TypeError(
            "Data without y has no labels, so it cannot take the teacher's place. Pass Data(x, y); "
            "or pass it as inputs=, with a Teacher that labels it."
        )
    _refuse_other_inputs(inputs, "Labelled Data")
    return _describe_data("x", data.parts, data.order, weight.shape[1], weight.dtype, weight.device)


def describe_clusters(
    clusters: Clusters, inputs: Any, title: str, weight: Tensor
) -> ClusteredInputs:
    """The checked clusters, for the student that has this `title` and `weight`."""
    _refuse_other_inputs(inputs, "Clusters")
    mixture, size = mixture_of(clusters, weight.device), weight.shape[1]
    if mixture.means.shape[1] != size:
        raise ValueError(
            f"The clusters' means have in_features={mixture.means.shape[1]}, but the {title} has "
            f"in_features={size}; give both the same."
        )
    if type(clusters).sample is not Clusters.sample:
        raise TypeError(
            f"teacher, a {type(clusters).__name__}, overrides sample, and training would not call "
            "that. Pass a function as inputs, with a Teacher that labels them."
        )
    return ClusteredInputs(size, weight.dtype, weight.device, mixture=mixture)


def describe_inputs(inputs: Any, size: int, dtype: torch.dtype, device: torch.device) -> InputModel:
    if inputs is TrainingSet or inputs is Data or inputs is GaussianInputs:
        raise TypeError(f"inputs is the class {inputs.__name__}; pass {inputs.__name__}(...).")
    if isinstance(inputs, tuple) and len(inputs) == 2 and getattr(inputs[0], "ndim", 0) == 2:
        raise TypeError("inputs is a pair. For labelled data, pass Data(x, y) as teacher.")
    if isinstance(inputs, Clusters):
        raise TypeError("Clusters have their own labels; pass them as teacher, not as inputs.")
    if isinstance(inputs, GaussianInputs):
        spectrum = spectrum_of(inputs, size, device)
        if spectrum is None:
            return WhiteInputs(size, dtype, device)
        return CorrelatedInputs(size, dtype, device, spectrum=spectrum)
    if isinstance(inputs, TrainingSet):
        return ReusedInputs(size, dtype, device, set_size=inputs.size, order=inputs.order)
    if isinstance(inputs, Data):
        if inputs.y is not None:
            raise TypeError("Data with y has its own labels; pass it as teacher, not as inputs.")
        return _describe_data("x", inputs.parts, inputs.order, size, dtype, device)
    if hasattr(inputs, "shape") or isinstance(inputs, list | tuple):
        return _bare_data(inputs, size, dtype, device)
    if callable(inputs):
        sampled = SampledInputs(size, dtype, device, sampler=inputs)
        # A trial, with a count other than N, so that a transposed answer is refused.
        sampled.sample(size + 1 if size < 4 else 3, torch.Generator(device).manual_seed(0))
        return sampled
    others = (
        "GaussianInputs(covariance), TrainingSet(size), Data(x), a [P, N] tensor, array or table, "
        "or a function (count, generator) -> [count, N]"
    )
    shown = inputs if isinstance(inputs, str) else type(inputs)
    kind = arguments.choice("inputs", shown, ["gaussian", "binary"], others)
    return (BinaryInputs if kind == "binary" else WhiteInputs)(size, dtype, device)
