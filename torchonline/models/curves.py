"""An activation as a function of one variable: its values, its mesh, and whether it is ±1."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.batches import in_whole_vectors
from .._support.gaussian.adaptive import Unresolved
from .._support.gaussian.mesh import CORE, MarginValues, PanelMesh, make_mesh
from .._support.switches import Switch, is_polynomial, listed_name, switches_of
from .._support.torch_internals import (
    DispatchMode,
    named_arguments,
    operation_name,
    reads_no_values,
)
from .activations import Activation, activate
from .value_sets import SIGNS, TracedValues, trace_values

_BATCH = 211  # a prime, as `trace_values` needs
_ROUNDING = 1e-6  # of float32
# The usual smooth operations turn or level off at these arguments, with either sign.
_BENDS = (0.0, 1.0, 3.0, 16.0)
_MOST_REMEMBERED = 64

# A mesh takes milliseconds, and each point of a sweep describes its modules anew.
_remembered: dict[tuple[Any, float], PanelMesh | str] = {}


class Curve:
    """An activation that takes NumPy arrays, with what its trace proves of it."""

    def __init__(self, activation: Activation, device: torch.device) -> None:
        self._activation, self._device = activation, device
        self._meshes: dict[float, PanelMesh | str] = {}  # or the cause that there is none

    def __call__(self, fields: np.ndarray) -> np.ndarray:
        """The values, computed on the device that has the activation's parameters."""
        flat = np.zeros(in_whole_vectors(fields.size))
        flat[: fields.size] = fields.ravel()
        values = self._apply(torch.from_numpy(flat).to(self._device))
        return values.detach().cpu().double().numpy()[: fields.size].reshape(fields.shape)

    def _apply(self, fields: Tensor) -> Tensor:
        """Call the activation with the axes `[batch, units]`, for which users write it."""
        return activate(self._activation, fields[:, None])[:, 0]

    def _trace(self) -> TracedValues:
        fields = torch.linspace(-6.01, 6.02, _BATCH, dtype=torch.float64, device=self._device)
        with torch.no_grad():
            return trace_values(self._apply, fields)

    @cached_property
    def _traced(self) -> TracedValues:
        return self._trace()

    def is_same(self, other: "Curve") -> bool:
        """Whether the two are known to be one function."""
        if isinstance(self._activation, str) or self._activation is other._activation:
            return self._activation == other._activation
        signature = self._traced.signature
        return signature is not None and signature == other._traced.signature

    def mesh(self, reach: float) -> PanelMesh:
        """Panels on which polynomials fit it, within ±`reach`. Raises `Unresolved` if none do."""
        if reach not in self._meshes:
            signature = self._trace().signature  # now, since the user may have changed the function
            if (found := _remembered.get((signature, reach))) is None:
                found = self._new_mesh(reach, signature is None)
            if signature is not None:
                if len(_remembered) >= _MOST_REMEMBERED:
                    _remembered.clear()
                _remembered[signature, reach] = found
            self._meshes[reach] = found
        if isinstance(mesh := self._meshes[reach], str):
            raise Unresolved(mesh)
        return mesh

    def _new_mesh(self, reach: float, is_untraced: bool) -> PanelMesh | str:
        tried = self._margins(np.linspace(-2.1, 2.2, 7))
        is_blind = is_untraced or any(np.isnan(margin.values).all() for margin in tried)
        try:
            return make_mesh(self, self._margins, reach, is_blind)
        except Unresolved as error:
            return str(error)

    def _margins(self, fields: np.ndarray) -> list[MarginValues]:
        # With a length that no other axis has, so that a margin's axis of fields can be told.
        padded = np.pad(fields, (0, _BATCH + -len(fields) % _BATCH), "edge")
        given = torch.from_numpy(padded).to(self._device)
        with torch.no_grad(), _MarginReader(len(padded)) as reader:
            self._apply(given)
        return [MarginValues(values[:, : len(fields)], levels) for values, levels in reader.margins]

    def _mesh_or_none(self, reach: float) -> PanelMesh | None:
        try:
            return self.mesh(reach)
        except Unresolved:
            return None

    def gives_signs(self, gain: float = 1.0) -> bool:
        """Whether the trace proves that `gain` times its value is ±1, but at single points."""
        if isinstance(self._activation, str):
            return self._activation == "sign" and abs(gain) == 1
        answer, values, signature = self._traced
        if not are_signs(gain * answer):
            return False
        if values is not None and {gain * value for value in values} <= SIGNS:
            return True
        # Between the cuts that the trace gives it is analytic, so there a flat fit is a proof.
        mesh = None if signature is None else self._mesh_or_none(self._widest_reach)
        return mesh is not None and not mesh.degree and are_signs(gain * mesh.values)

    def may_give_signs(self, gain: float = 1.0) -> bool:
        """Whether no range of fields was found on which `gain` times its value is not ±1."""
        if isinstance(self._activation, str):
            return self.gives_signs(gain)
        if not are_signs(gain * self._traced.answer):
            return False
        mesh = self._mesh_or_none(CORE)
        return mesh is None or (not mesh.degree and are_signs(gain * mesh.values))

    @property
    def _widest_reach(self) -> float:
        """The largest field to try. In a huge one, u + (sgn(u) − u) would lose its digits."""
        return 2.0**24 if self._traced.values is None else 2.0**64

    @cached_property
    def height_of_step(self) -> float:
        """h if it is h sgn(field), whatever it gives at 0, and otherwise 0."""
        if isinstance(self._activation, str):
            return float(self._activation == "sign")
        height = 0.0
        for reach in () if self._traced.signature is None else (CORE, self._widest_reach):
            mesh = self._mesh_or_none(reach)
            if mesh is None or mesh.degree or mesh.edges[1:-1].tolist() != [0]:
                return 0.0
            height = height or float(mesh.values[1])
            if not np.allclose(mesh.values, [-height, height], _ROUNDING, 0):
                return 0.0
        return height


def are_signs(values: Any) -> bool:
    """Whether all of a tensor or an array is ±1, but for rounding."""
    return bool((abs(abs(values) - 1) < _ROUNDING).all())


def lone_weight(readout: Tensor | None) -> float:
    """The factor between an output and the one unit that makes it, or 0 if several units do."""
    if readout is None:
        return 1.0
    return float(readout.sum()) if int(readout.count_nonzero()) == 1 else 0.0


class _MarginReader(DispatchMode):
    """Lists the margins of each operation: the values at whose levels it may jump, kink or bend."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self.margins: list[MarginValues] = []

    def _add(self, values: Tensor, levels: Any = None) -> None:
        """List a margin. One without an axis of fields, as after a mask, is listed as NaN."""
        columns = np.full((1, self._count), np.nan)
        if self._count in values.shape:
            rows = values.detach().cpu().double().movedim(values.shape.index(self._count), -1)
            columns = rows.numpy().reshape(-1, self._count).copy()
        self.margins.append(MarginValues(columns, levels))

    def _varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._count in value.shape

    def _add_switch(self, switch: Switch) -> None:
        value, level, period = switch
        if period is not None:
            self._add((value - level) / period)
        elif self._varies(value) and self._varies(level):
            self._add(value - level, np.zeros(1))
        elif self._varies(value) or self._varies(level):
            value, level = (value, level) if self._varies(value) else (level, value)
            self._add(value, np.unique(level.tolist() if isinstance(level, Tensor) else level))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = named_arguments(func, args, kwargs or {})
        name = listed_name(operation_name(func), given)
        varying = [x for x in given.values() if self._varies(x) and x.is_floating_point()]
        if name == "index" and any(x is not None and x.dtype == torch.bool for x in args[1]):
            self._add(torch.empty(0))
        elif varying and not reads_no_values(func) and not is_polynomial(name, given, varying):
            switches = switches_of(name, given)
            for switch in switches:
                self._add_switch(switch)
            sizes = np.array([*_BENDS, *(x for x in given.values() if isinstance(x, int | float))])
            for x in () if switches else varying:
                self._add(x, np.unique(np.r_[sizes, -sizes]))
        return func(*args, **kwargs or {})
