"""Every use of torch's private API. When a new torch moves something, only this file changes."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as _leaves
from torch.utils._pytree import tree_map as _map

__all__ = [
    "DispatchMode",
    "has_forward_hooks",
    "named_arguments",
    "operation_name",
    "reads_no_values",
    "standard_gamma",
    "storage_key",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "with_own_tensors",
    "write_count",
    "writes_in_place",
]

Module = TypeVar("Module", bound=nn.Module)

# Torch's functions on nested values are slow beside a small rule, so they get only rare kinds.
_LEAVES = {Tensor, float, int, bool, str, type(None), torch.dtype}


def tree_leaves(value: Any) -> list[Any]:
    """All that is inside nested tuples, lists and dicts."""
    if (kind := type(value)) in _LEAVES:
        return [value]
    if not (kind is tuple or kind is dict or kind is list or hasattr(kind, "_make")):
        return _leaves(value)
    leaves = []
    for part in value.values() if kind is dict else value:
        leaves += [part] if type(part) in _LEAVES else tree_leaves(part)
    return leaves


def tree_map(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """`value` with `function` of each leaf, and of what the `others` have in its place."""
    if (kind := type(value)) in _LEAVES:
        return function(value, *others)
    visit = partial(tree_map, function)
    if kind is dict:
        alike = (map(other.__getitem__, value) for other in others)
        return dict(zip(value, map(visit, value.values(), *alike), strict=True))
    if kind is tuple or kind is list or hasattr(kind, "_make"):
        return getattr(kind, "_make", kind)(starmap(visit, zip(value, *others, strict=True)))
    return _map(function, value, *others)


def tree_map_only(kind: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` of each leaf of this `kind`."""
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, value)


class DispatchMode(TorchDispatchMode):
    """A context whose `__torch_dispatch__` sees each of torch's basic (ATen) operations."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes over a second


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of an ATen operation, defaults included, under the names in its schema."""
    given = {argument.name: argument.default_value for argument in operation._schema.arguments}
    return given | dict(zip(given, args, strict=False)) | kwargs


def operation_name(operation: Any) -> str:
    """The name of an ATen operation, which its in-place form shares."""
    return operation.overloadpacket.__name__.removesuffix("_")


def reads_no_values(operation: Any) -> bool:
    """Whether an ATen operation only makes a view, or a new tensor like its argument."""
    name = operation_name(operation)
    return operation.is_view or name.endswith("_like") or name.startswith("new_")


def writes_in_place(operation: Any) -> bool:
    return operation._schema.is_mutable


def storage_key(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, while it lives. A sparse one has no storage."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def standard_gamma(shape: Tensor, generator: torch.Generator) -> Tensor:
    """Gamma numbers from `generator`, which torch's public distribution does not take."""
    return torch._standard_gamma(shape, generator=generator)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def with_own_tensors(module: Module) -> Module:
    """A copy that shares everything with `module` except its parameters, buffers and layers."""
    twin = copy.copy(module)
    own = module._parameters, module._buffers, module._modules
    twin._parameters, twin._buffers, twin._modules = copy.deepcopy(own)
    return twin
