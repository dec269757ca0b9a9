"""What teachers and students share: units, and the head that follows their fields."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from .._support import arguments
from .activations import Activation, check_activation
from .heads import Head, HeadFunction, ModuleHead, UnitHead, call_head, check_head, unit_outputs


def standard_normal(shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    """Normals in float64 from the generator's device, so that a seed gives one model anywhere."""
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(
            f"generator must be like torch.Generator().manual_seed(0), got {generator!r}."
        )
    device = "cpu" if generator is None else generator.device
    return torch.randn(shape, generator=generator, dtype=torch.float64, device=device).cpu()


def orthonormal_rows(count: int, avoid: Tensor, generator: torch.Generator | None) -> Tensor:
    """`count` uniformly random orthonormal rows, orthogonal to the rows of `avoid`."""
    rows = torch.cat([avoid, standard_normal((count, avoid.shape[1]), generator)])
    q, r = torch.linalg.qr(rows.T)
    # QR fixes the signs by its own convention, which would bias the directions.
    return (q * r.diagonal().sign()).T[len(avoid) :]


def is_drawn_like(first: "Perceptron", second: "Perceptron") -> bool:
    """Whether both got the same random numbers, and their first rows are still parallel."""
    if first._drawn_from is None or first._drawn_from != second._drawn_from:
        return False
    row, other = (x.weight[0].detach().cpu().double() for x in (first, second))
    return bool(torch.cosine_similarity(row, other, dim=0) > 1 - 1e-6)


def independent_rows(rows: Tensor) -> Tensor:
    """Orthonormal rows with the same span, for a small N in which repeated rows leave no room."""
    _, values, directions = torch.linalg.svd(rows, full_matrices=False)
    return directions[values > 1e-6 * values.max()]


def check_weight_shape(name: str, weight: Tensor, is_ensemble: bool = False) -> None:
    if weight.ndim != 2 + is_ensemble or not weight.numel():
        raise ValueError(
            f"{name}.weight must have the shape [{'count, ' * is_ensemble}units, in_features], got "
            f"{list(weight.shape)}. One vector w is w[None]; for many runs, pass replicas=."
        )


def out_of_range(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Which float64 rows would overflow in `dtype`, or lose their direction by underflow."""
    limits, typical = torch.finfo(dtype), rows.abs().mean(-1)
    return (rows.abs().amax(-1) > limits.max) | ((typical < limits.tiny) & (typical > 0))


def _readout_vector(readout: Any, units: int) -> Tensor | None:
    if readout is None:
        return None
    if isinstance(readout, str):
        arguments.choice("readout", readout, ["sum", "mean"], "None, or one number for each unit")
        return torch.full((units,), 1 if readout == "sum" else 1 / units, dtype=torch.float64)
    if isinstance(readout, nn.Module):
        raise TypeError(f"readout is a vector. Pass a layer such as {readout} as head=.")
    vector = arguments.array("readout", readout)
    if vector.shape != (units,):
        raise ValueError(
            f"readout must have one number for each of the {units} units, got shape {vector.shape}."
        )
    return torch.from_numpy(vector)


class Perceptron(nn.Module):
    """`forward(x)` is `respond(field(x))`, free of noise."""

    weight: Tensor
    activation: Activation | None
    readout: Tensor | None
    head: HeadFunction | None
    _drawn_from: int | None = None  # a hash of the generator's state before the weight was drawn

    def _set_up(
        self,
        in_features: Any,
        units: Any,
        activation: Any,
        readout: Any,
        head: Any,
        noise_var: Any,
        generator: Any,
        device: Any,
        dtype: Any,
    ) -> Tensor:
        """Check and keep the shared arguments. Returns the weight, for the caller to fill."""
        n, units = arguments.integer("in_features", in_features), arguments.integer("units", units)
        device = arguments.device(device)
        dtype = arguments.weight_dtype("dtype", dtype or torch.get_default_dtype())
        if head is None:
            activation = "sign" if activation is None else activation
            self.activation, self.head = check_activation("activation", activation, device), None
        else:
            _refuse_beside_head("", activation, readout)
            self.activation, self.head = None, check_head("head", head)
            if isinstance(head, nn.Module):
                head.to(device)
        self.noise_var = arguments.number("noise_var", noise_var, 0)
        arguments.fits_in_memory(
            f"A weight of {units} × {n}", 20 * units * n, device, "lower in_features or units"
        )
        vector = _readout_vector(readout, units)
        self.register_buffer("readout", None if vector is None else vector.to(device, dtype))
        source = generator if isinstance(generator, torch.Generator) else torch.default_generator
        self._drawn_from = zlib.crc32(source.get_state().numpy().tobytes())
        return torch.empty(units, n, device=device, dtype=dtype)

    @property
    def in_features(self) -> int:
        return self.weight.shape[-1]

    @property
    def units(self) -> int:
        return self.weight.shape[-2]

    def field(self, x: Tensor) -> Tensor:
        """W x: `[..., in_features]` to `[..., units]`."""
        return nn.functional.linear(x, self.weight)

    def respond(self, field: Tensor) -> Tensor:
        """The answer to these fields: `[..., units]` to `[..., outputs]`."""
        if self.head is not None:
            return call_head(self.head, field)
        return unit_outputs(self.activation, self.readout, field)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return self.respond(self.field(x))

    def extra_repr(self) -> str:
        readout = "" if self.readout is None else f", readout={self.readout.tolist()}"
        head = f", activation={self.activation!r}{readout}"
        if self.head is not None:  # a module is listed as a child
            head = "" if isinstance(self.head, nn.Module) else f", head={self.head!r}"
        return (
            f"in_features={self.in_features}, units={self.units}{head}, noise_var={self.noise_var}"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles from before version 0.3 have no head.
        super().__setstate__(state if "head" in state["_modules"] else {"head": None} | state)


def _refuse_beside_head(prefix: str, activation: Any, readout: Any) -> None:
    for name, value in {"activation": activation, "readout": readout}.items():
        if value is not None:
            raise ValueError(
                f"{prefix}head takes the place of activation and readout, but {prefix}{name} is "
                f"{value!r} too. Leave that at None, and make it part of the head."
            )


def frozen_head(name: str, network: Perceptron, is_trainable: bool = False) -> Head:
    """The network's head as it is now. `name` is what messages call the network."""
    device, units = network.weight.device, network.units
    if network.head is not None:
        _refuse_beside_head(f"{name}.", network.activation, network.readout)
        return ModuleHead(f"{name}.head", network.head, units, device, is_trainable)
    activation = check_activation(f"{name}.activation", network.activation, device)
    return UnitHead(activation, units if network.readout is None else 1, device)
