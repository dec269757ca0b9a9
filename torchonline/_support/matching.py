"""Lets users' code meet tensors of another dtype or device than its own constants."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .torch_internals import tree_leaves, tree_map_only

_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod")}


class MatchTensors(TorchFunctionMode):
    """Brings constants to the dtype and device of `like`, where torch would refuse them."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "__setitem__" and isinstance(args[2], Tensor):
            return func(*args[:2], args[2].to(args[0]))
        leaves = tree_leaves((args, kwargs))
        meets_like = any(isinstance(v, Tensor) and v.dtype == self._like.dtype for v in leaves)
        is_in_place = name.endswith("_") and not name.endswith("__")
        written = args[0] if is_in_place or name in _AUGMENTED else kwargs.get("out")

        def matched(value: Tensor) -> Tensor:
            widens = meets_like and value.is_floating_point() and value is not written
            return value.to(self._like) if widens else value.to(self._like.device)

        args, kwargs = tree_map_only(Tensor, matched, (args, kwargs))
        result = func(*args, **kwargs)
        if self._like.device.type == "cpu":
            return result
        # What the code makes goes there at once, or writing into it would change only a copy.
        return tree_map_only(Tensor, lambda value: value.to(self._like.device), result)
