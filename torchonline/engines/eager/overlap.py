"""The overlap engine in torch operations. `reduced.py` describes its rows [C | P].

The replicas are the last axis, along which torch vectorises.
"""

import numpy as np
import torch
from torch import Tensor

from ..._support.reproducibility import next_seed
from ..._support.torch_internals import standard_gamma
from ...dynamics.model import Model
from ..base import EngineStart
from ..reduced import basis_size, factor_freedoms, reduced_form, row_length, why_not_reducible
from .engine import TorchEngine, bartlett, drifted, gram_schmidt
from .graphs import Feed

_TINY = 1e-290  # keeps an input without variance from making 0/0


class TorchOverlap(TorchEngine):
    """The overlap engine with the torch back end."""

    name = "overlap"
    make_form = reduced_form

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        return why_not_reducible(model)

    @classmethod
    def bytes_per_replica(cls, model: Model) -> int:
        return 8 * (6 * model.rows * row_length(model) + 2 * model.noise.normals)

    @classmethod
    def _numbers_per_input(cls, model: Model) -> int:
        shown = model.views.width * model.span.size * model.views.is_random
        return row_length(model) + len(factor_freedoms(model)) + shown

    def __init__(self, model: Model, start: EngineStart) -> None:
        self._basis = basis_size(model)
        width, self._freedoms = row_length(model), factor_freedoms(model)
        super().__init__(model, start)
        self._table = self._radii.new_empty(model.rows, width, start.replicas)  # rows of [C | P]
        self._columns = [slice(i, i + model.rows) for i in range(self._basis, width, model.rows)]
        self._factor, *self._later_factors = (self._table[:, own] for own in self._columns)  # P
        mixes = any(block.mixes and len(block.rows) > 1 for block in model.row_layout.blocks)
        self._update_factor = _factorise_anew if mixes else _update_factor
        self._products = torch.empty_like(self._table)
        self._singles: Tensor | None = None
        # These views are made once, because making one takes as long as a product.
        self._field_rows = self._radii.new_empty(model.rows, start.replicas)
        self._field = self._field_rows.T
        self._fixed = self.form.fixed
        self._begin()

    def _draw_inputs(self, length: int, generator: torch.Generator, view: Tensor) -> Feed:
        if self._singles is None:  # reused, since fresh memory for each block costs page faults
            shape = (length, *self._table.shape[1:])
            self._singles = self._table.new_empty(shape, dtype=torch.float32)
            self._z = self._table.new_empty(shape)
        z, model = self._z.copy_(self._singles.normal_(generator=generator)), self.model
        chi_square = _chi_square_on_cpu if z.device.type == "cpu" else _chi_square
        squares = [chi_square(z[:, 0], freedom, generator) for freedom in self._freedoms]
        self._shape_inputs(z, squares, view)
        inside, shown = z[:, : self._fixed.shape[1]], model.views.of(self._fixed)[view]
        if shown.shape[1] == 1:  # the replicas share each example's view
            fields = (shown[:, 0] @ inside).mT
        else:
            fields = (shown * inside.mT[:, :, None]).sum(-1)
        # c is the length of the input outside the row's coordinates, here divided by N.
        feed = {f"c{k}": square.sqrt_() / self._size for k, square in enumerate(squares)}
        feed |= {"z": z, "fixed_field": fields}
        if count := len(model.row_layout.drifting):
            width, like = z.shape[1], z.new_empty(length, self.start.replicas, count)
            normals = z.new_empty(*like.shape, width + count).normal_(generator=generator)
            for a in range(count):
                like[..., a] = chi_square(like[..., a], model.size - width - a, generator)
            normals[..., width:] = bartlett(normals[..., width:], like)
            feed["drift_normals"] = normals
        return feed

    def _shape_inputs(self, z: Tensor, squares: list[Tensor], view: Tensor) -> None:
        """Give a block of white inputs the model's clusters or covariance, in place."""
        if (mixture := self.model.inputs.mixture) is not None:
            z.mul_(mixture.deviations[view][:, None])
            z[:, : self._fixed.shape[1]] += self._fixed[view].mT
            squares[0].mul_(mixture.variances[view]).add_(_TINY)
        if (deviations := self.form.deviations) is not None:
            z.mul_(deviations[:, None])
            for square, columns in zip(squares, self._columns, strict=True):
                square.mul_(deviations[columns.start] ** 2).add_(_TINY)

    def _fields(self, feed: Feed) -> dict[str, Tensor | None]:
        model, table = self.model, self._table
        torch.sum(torch.mul(table, feed["z"], out=self._products), 1, out=self._field_rows)
        parts: dict[str, Tensor | None] = {"field": self._field, "fixed_field": feed["fixed_field"]}
        if "Q" in model.reads:
            is_white = self.form.deviations is None
            parts["Q"] = (table if is_white else self.form.seen(table.mT).mT).square().sum(1).T
        if "R" in model.reads:
            parts["R"] = self._overlaps(self.form.seen(self._rows()))
        return parts

    def _add(self, feed: Feed, change: Tensor) -> None:
        f, z, size = change.T, feed["z"], self.model.size
        factors = enumerate((self._factor, *self._later_factors))
        if len(f) == 1:
            self._table.addcmul_(f, z, value=1 / size)
            for k, P in factors:
                P.hypot_(f * feed[f"c{k}"])
        else:
            g = f / self._size
            self._table[:, : self._basis].addcmul_(g[:, None], z[: self._basis])
            for k, P in factors:
                self._update_factor(P, g, z[self._columns[k]], feed[f"c{k}"] * size)

    def _drift(self, feed: Feed, loss: Tensor) -> None:
        """Turn the drifting rows, and fold their new directions into their own columns of P."""
        count = len(self.model.row_layout.drifting)
        rows = self._rows()[:, -count:]
        wider = drifted(torch.nn.functional.pad(rows, (0, count)), feed["drift_normals"], loss)
        rows[..., :-count] = wider[..., : -2 * count]
        rows[..., -count:] = gram_schmidt(wider[..., -2 * count :])[0]

    def _rows(self) -> Tensor:
        return self._table.permute(2, 0, 1)


def _chi_square_on_cpu(like: Tensor, freedom: int, generator: torch.Generator) -> Tensor:
    """χ² numbers from NumPy, which is three times as fast as torch on a CPU."""
    numbers = np.random.Generator(np.random.SFC64(next_seed(generator)))
    return torch.from_numpy(numbers.chisquare(freedom, tuple(like.shape)))


def _chi_square(like: Tensor, freedom: int, generator: torch.Generator) -> Tensor:
    return 2 * standard_gamma(torch.full_like(like, freedom / 2), generator)


def _factorise_anew(P: Tensor, g: Tensor, z: Tensor, c: Tensor) -> None:
    """Make P a triangular factor of [P + g zᵀ, g c], where mixing has left P in any form."""
    wide = torch.cat([torch.addcmul(P, g[:, None], z), (g * c)[:, None]], 1)
    P.copy_(gram_schmidt(wide.permute(2, 0, 1))[0].permute(1, 2, 0))


def _update_factor(P: Tensor, g: Tensor, z: Tensor, c: Tensor) -> None:
    """Make P a triangular factor of [P + g zᵀ, g c], by two sweeps of Givens rotations."""
    spare = torch.zeros_like(g)
    # Each view takes as long as a product, so none is made twice.
    columns = [(column[j:], spare[j:]) for j, column in enumerate(P.unbind(1))]

    def rotate(pair: tuple[Tensor, Tensor], cosine: Tensor, sine: Tensor) -> None:
        column, rest = pair
        moved = sine * rest
        rest.mul_(cosine).addcmul_(sine, column, value=-1)
        torch.addcmul(moved, cosine, column, out=column)

    # Turn the frame until the input's part outside the basis lies along the spare column alone.
    from_here_on = z.new_ones(len(z) + 1, len(z) + 1).triu_()  # faster than flip and cumsum
    lengths = (from_here_on @ torch.cat([z, c[None]]).square_()).sqrt_()
    cosines, sines = lengths[1:] / lengths[:-1], -z / lengths[:-1]
    for pair, cosine, sine in reversed(list(zip(columns, cosines, sines, strict=True))):
        rotate(pair, cosine, sine)
    spare.addcmul_(g, lengths[0])
    # Fold the spare column back into P. A row that is zero or has diverged must rotate no other.
    # Its quotients come out as NaN, and are replaced by those of no rotation.
    for pair, kept, other in zip(columns, P.diagonal().T, spare, strict=True):
        length = torch.hypot(kept, other).nan_to_num_(torch.nan, torch.nan)
        rotate(pair, (kept / length).nan_to_num_(1.0), (other / length).nan_to_num_(0.0))
