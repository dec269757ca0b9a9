"""Where torch's basic (ATen) operations jump or kink. Either place is called a *switch*.

Activations, heads and error functions are read by these tables as they run. A rule is read from its
program, whose primitives are listed here too. An entry's parameters are named as in the
operation's schema, and it gives the operation's switches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Switch(NamedTuple):
    """The place where `value` equals `level`, plus any whole number of periods if it has one."""

    value: Any
    level: Any = 0.0
    period: Any = None


Entry = Callable[..., list[Switch]]


def _table(entries: dict[str, Entry]) -> dict[str, Entry]:
    return {name: entry for names, entry in entries.items() for name in names.split()}


def _at(value: Any, *levels: Any) -> list[Switch]:
    return [Switch(value, level) for level in levels if level is not None]


def _rounding(self: Any, decimals: int = 0, **_: Any) -> list[Switch]:
    return [Switch(self, 0.5 * 10.0**-decimals, 10.0**-decimals)]


def _largest(self: Tensor, dim: Any = None, **_: Any) -> list[Switch]:
    return [Switch(self, self.amax(() if dim is None else dim, True))]


def _smallest(self: Tensor, dim: Any = None, **_: Any) -> list[Switch]:
    return _largest(-self, dim)


def _order(self: Tensor, dim: int | None = None, **_: Any) -> list[Switch]:
    ordered = self.movedim(-1 if dim is None else dim, -1).sort().values
    return [Switch(ordered[..., 1:], ordered[..., :-1])]


def _search(sorted_sequence: Tensor, self: Any, **_: Any) -> list[Switch]:
    return [Switch(torch.as_tensor(self)[..., None], sorted_sequence[..., None, :])]


def _norm(self: Tensor, ord: float, dim: Any, **_: Any) -> list[Switch]:
    extreme = {torch.inf: _largest, -torch.inf: _smallest}.get(ord)
    return [Switch(self), *(extreme(self.abs(), dim) if extreme else ())]


# Operations that are constant between their jumps.
STEPS = _table(
    {
        "lt le gt ge eq ne": lambda self, other, **_: [Switch(self, other)],
        "sign sgn signbit heaviside": lambda self, **_: [Switch(self)],
        "floor ceil trunc": lambda self, **_: [Switch(self, period=1.0)],
        "round rint": _rounding,
        "floor_divide": lambda self, other, **_: [Switch(self, period=other)],
        "bucketize": lambda self, boundaries, **_: _search(boundaries, self),
        "searchsorted": _search,
        "argmax": _largest,
        "argmin": _smallest,
    }
)
# The other operations that jump.
JUMPS = _table(
    {
        "frac": STEPS["trunc"],
        "fmod remainder": STEPS["floor_divide"],
        "copysign atan2": lambda self, other, **_: [Switch(self), Switch(other)],
        "threshold": lambda self, threshold, **_: _at(self, threshold),
        "hardshrink": lambda self, lambd, **_: _at(self, -lambd, lambd),
        # From torch's default threshold on, its jump is too small to matter.
        "softplus": lambda self, beta, threshold, **_: (
            _at(self, threshold / beta) if threshold < 20 else []
        ),
    }
)
# Operations that are continuous, but whose slope may jump. Those that sort or choose may also give
# indices, which are steps.
KINKS = _table(
    {
        "abs fabs relu leaky_relu elu celu _prelu_kernel": STEPS["sign"],
        "maximum minimum fmax fmin": STEPS["lt"],
        "clamp clamp_min clamp_max": lambda self, min=None, max=None, **_: _at(self, min, max),
        "hardtanh": lambda self, min_val, max_val, **_: _at(self, min_val, max_val),
        "hardsigmoid hardswish": lambda self, **_: _at(self, -3.0, 3.0),
        "softshrink": JUMPS["hardshrink"],
        "linalg_vector_norm": _norm,
        "max amax": _largest,
        "min amin": _smallest,
        "aminmax": lambda self, dim, **_: _largest(self, dim) + _smallest(self, dim),
        "sort topk kthvalue median cummax cummin": _order,
    }
)
SWITCHES = STEPS | JUMPS | KINKS

_POLYNOMIAL_NAMES = """
    add sub rsub mul neg addcmul lerp sum mean prod cumsum mm bmm mv dot addmm addmv mse_loss where
    masked_fill fill clone copy _to_copy _unsafe_view cat stack flip roll repeat index gather
"""
_POLYNOMIALS = set(_POLYNOMIAL_NAMES.split())


def listed_name(name: str, given: dict[str, Any]) -> str:
    """The name under which the tables list a call, which its arguments `given` may change."""
    if given.get("rounding_mode"):
        return "floor_divide"
    if name == "_to_copy" and not (given["dtype"] or torch.float64).is_floating_point:
        return "sign" if given["dtype"] == torch.bool else "trunc"
    return name + "imum" if name in ("max", "min") and "other" in given else name


def switches_of(name: str, given: dict[str, Any]) -> list[Switch]:
    """The switches of a call. Ask before it runs, since it may overwrite its arguments."""
    if name not in SWITCHES:
        return []
    truths = {k: x for k, x in given.items() if isinstance(x, Tensor) and x.dtype == torch.bool}
    return SWITCHES[name](**given | {k: x.double() for k, x in truths.items()})


def is_polynomial(name: str, given: dict[str, Any], varying: list[Tensor]) -> bool:
    """Whether a call is a polynomial in the `varying` ones of its arguments.

    Any other call without switches has a *bend*: a place where it turns or levels off.
    """
    if name == "pow":
        return not isinstance(power := given["exponent"], Tensor) and power in range(100)
    if name == "div":
        return all(x is not given["other"] for x in varying)
    return name in _POLYNOMIALS
