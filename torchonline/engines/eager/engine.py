"""What the torch engines share: random numbers in blocks, and a loop that never waits for a GPU."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._support.reproducibility import keyed_generator
from ...dynamics.example import Example, Update
from ...dynamics.layout import as_slice
from ...dynamics.model import Model
from ..base import Engine, EngineStart, EngineState, copied
from ..rescaling import rescale_tensors
from ..ties import REJOIN_PERIOD
from .graphs import GRAPH_LENGTH, Feed, GraphedSteps

_NUMBERS_IN_BLOCK = {"cpu": 2**18, "cuda": 2**24}
_LONGEST_BLOCK = 1024
_SHORTEST = 1e-145  # the square of a shorter length may have lost digits to underflow


class TorchEngine(Engine):
    """An engine whose step is made of torch operations.

    Random numbers are drawn for a block of examples at once, as a `Feed`. A step reads only its
    feed and the state, and writes only in place, so that a CUDA graph can replay it.
    """

    backend = "torch"

    @classmethod
    def bytes_needed(cls, model: Model, replicas: int) -> int:
        length, numbers = cls._block_size(model, replicas)
        # A number is drawn in float32 and kept in float64. Each example also has a view, its fields
        # and its time, and a graph has a copy of some examples.
        each = 2 * numbers + replicas * (model.views.width + 4)
        in_graph = GRAPH_LENGTH * (model.device.type == "cuda" and length >= GRAPH_LENGTH)
        scalars = 8 * replicas * model.scalars  # with their changes, and autograd's copies
        return super().bytes_needed(model, replicas) + 8 * (
            length * each + in_graph * numbers + scalars
        )

    @classmethod
    def _block_size(cls, model: Model, replicas: int) -> tuple[int, int]:
        """How many examples a block has, and how many numbers each takes over all replicas."""
        inputs = cls._numbers_per_input(model) * (1 + len(model.row_layout.drifting))
        numbers = replicas * (inputs + model.noise.normals + model.noise.uniforms)
        fitting = _NUMBERS_IN_BLOCK.get(model.device.type, 2**24) // numbers
        length = min(max(1, fitting), _LONGEST_BLOCK)
        if model.device.type == "cuda" and length > GRAPH_LENGTH:
            length -= length % GRAPH_LENGTH
        return length, numbers

    @classmethod
    def _numbers_per_input(cls, model: Model) -> int:
        return model.size

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        self._radii = radii = self.starting_lengths[..., None]
        self._scalars = radii.new_empty(model.scalars, start.replicas).T  # strided like the fields
        self._spherical = [as_slice(b.rows) for b in model.row_layout.blocks if b.is_spherical]
        self._memory: Any = None
        # N is a tensor, because a GPU divides by a Python number inexactly, through its reciprocal.
        self._size = radii.new_full((), model.size)
        self._seen_fixed = self.form.seen(self.form.fixed)
        self._exponents = radii.new_empty(start.replicas, model.rows)
        self._block_length = self._block_size(model, start.replicas)[0]
        self._block: tuple[int, Feed] = (-1, {})
        self._graph = GraphedSteps() if self._graphable() else None
        self._check_every = self.rescaling.period
        if self.ties:
            self._check_every = min(self._check_every, REJOIN_PERIOD)

    @abstractmethod
    def _draw_inputs(self, length: int, generator: torch.Generator, view: Tensor) -> Feed:
        """The inputs of a block. `view`, `[length, replicas or 1]`, picks a teacher or cluster."""

    @abstractmethod
    def _fields(self, feed: Feed) -> dict[str, Tensor | None]:
        """The parts of the `Example` that come from the rows."""

    @abstractmethod
    def _add(self, feed: Feed, change: Tensor) -> None:
        """W += f xᵀ/N."""

    @abstractmethod
    def _drift(self, feed: Feed, loss: Tensor) -> None:
        """Turn the drifting rows, so that their cosine with themselves is 1 − `loss`."""

    @abstractmethod
    def _rows(self) -> Tensor:
        """The tensor that `_add` changes, as `[replica, row, ...]`."""

    def _step(self, feed: Feed) -> None:
        model = self.model
        given = {name: feed.get(name) for name in ("t", "counts", "normals", "uniforms")}
        given |= self._fields(feed)
        if "Q_matrix" in model.reads:
            given["Q_matrix"] = self._overlaps_of_units()
        update = model(Example(scalars=self._scalars, **given), self._memory)  # type: ignore[arg-type]
        if model.memory_shape is not None or model.moves_scalars:
            update = copied(update)  # its parts may be views of what is about to change
        if model.memory_shape is None:
            self._memory = update.memory
        else:
            self._memory.copy_(update.memory)
        if update.scalar_change is not None:
            self._scalars.add_(update.scalar_change, alpha=1 / model.size)
        taken = [] if update.shares is None else list(self._taken_shares(update.shares))
        if model.shrinks:
            self._rows().mul_(self._kept_fraction(update))
        for rows, share in taken:
            self._rows()[:, rows].add_(share)
        self._add(feed, update.change)
        for rows in self._spherical:
            self._rows()[:, rows].mul_(self._radii[:, rows] / self._squares(rows).sqrt())
        if model.row_layout.drifting:
            assert update.shares is not None
            self._drift(feed, update.shares[:, -1:])

    def _taken_shares(self, shares: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The terms of A W, each with the rows that it is added to."""
        for block, sources in self.model.row_layout.with_columns():
            for first, column in sources:
                count = len(block.rows)
                share = shares[:, column : column + count, None]
                yield as_slice(block.rows), share * self._rows()[:, first : first + count]
            for source, column in self.model.row_layout.dense_columns(block):
                matrix = shares[:, column : column + len(block.rows) * len(source)]
                matrix = matrix.unflatten(1, (len(block.rows), len(source)))
                yield as_slice(block.rows), matrix @ self._rows()[:, as_slice(source)]

    def _squares(self, rows: slice) -> Tensor:
        return self._rows()[:, rows].square().sum(-1, keepdim=True)

    def _overlaps(self, rows: Tensor) -> Tensor | None:
        """`Example.R`, from the rows as the inputs see them, `[replica, row, ...]`."""
        shape = self.model.row_layout
        others = rows if shape.drifting else self._seen_fixed[None]
        parts = [
            (rows[:, i : i + n, : others.shape[-1]] * others[:, j : j + n]).sum(-1)
            for i, j, n in shape.overlaps
        ]
        return torch.cat(parts, 1) if parts else None

    def _overlaps_of_units(self) -> Tensor:
        """`Example.Q_matrix`."""
        matrices = self.model.row_layout.overlap_matrices()
        shown = (self.form.seen(self._rows()[:, as_slice(rows)]) for rows, _ in matrices)
        return torch.cat([(rows @ rows.mT).flatten(1) for rows in shown], 1)

    def _kept_fraction(self, update: Update) -> Tensor | float:
        """1 − λ/N, shaped to scale `_rows`."""
        if not isinstance(update.shrinkage, Tensor):
            return 1 - update.shrinkage / self.model.size
        return (1 - update.shrinkage.to(update.change) / self._size).unsqueeze(-1)

    def _graphable(self) -> bool:
        """Whether a CUDA graph can replay the steps. It runs no Python and restores no ties."""
        model, is_long = self.model, self._block_length >= GRAPH_LENGTH
        is_plain = model.why_needs_inputs is None and not self.ties
        return model.device.type == "cuda" and is_long and is_plain

    def _queue(self, stop: int) -> None:
        while self.example < stop:
            done = self.example - self.start.example
            index, offset = divmod(done, self._block_length)
            if self._block[0] != index:
                self._block = (-1, {})  # so that a GPU never holds two blocks
                self._block = (index, self._draw_block(index))
            if done % self.rescaling.period == 0:
                rescale_tensors(self.rescaling, self._rows(), self._exponents, self.form.seen)
            if done % self._check_every == 0:
                self.ties.restore(self._rows(), self.form.fixed)
                self.ties.restore_scalars(self._scalars)
            count = min(stop - self.example, self._block_length - offset)
            count = min(count, self._check_every - done % self._check_every)
            # Graphs start at fixed places, so that an example has one alignment in memory
            # wherever the run pauses: cuBLAS chooses its order of summation by that.
            if self._graph is not None and offset % GRAPH_LENGTH:
                count = min(count, -offset % GRAPH_LENGTH)
            self._run(
                {name: part[offset : offset + count] for name, part in self._block[1].items()}
            )
            self.example += count

    def _run(self, feeds: Feed) -> None:
        done = 0
        if self._graph is not None:
            done = self._graph.run(self._step, [x for x in self._view() if x is not None], feeds)
        for parts in zip(*(part[done:] for part in feeds.values()), strict=True):
            self._step(dict(zip(feeds, parts, strict=True)))

    def _draw_block(self, index: int) -> Feed:
        """The feed of a block. Blocks count from the fit's start, so pauses do not move them."""
        model, start, length = self.model, self.start, self._block_length
        keys = (start.seed, self.name, start.example)
        like: dict[str, Any] = {
            "generator": keyed_generator(model.device, *keys, "noise", offset=index),
            "device": model.device,
        }
        first, shape = start.example + index * length, (length, start.replicas)
        examples = torch.arange(first, first + length, device=model.device)[:, None]
        uniforms = torch.rand(shape, dtype=torch.float64, **like) if model.views.is_random else None
        generator = keyed_generator(model.device, *keys, offset=index)
        if (mixture := model.inputs.mixture) is None:
            view = model.views.pick(examples, uniforms).long()
            feed = self._draw_inputs(length, generator, view)
        else:
            assert uniforms is not None
            view = mixture.pick(uniforms)
            feed = self._draw_inputs(length, generator, view) | {
                "fixed_field": mixture.labels[view]
            }
        if "t" in model.reads:
            t = (examples - start.origin).double() / self._size
            feed["t"] = t[..., None].expand(*shape, 1)
        if "counts" in model.reads:
            counts = torch.stack([examples, examples - start.origin], -1)
            feed["counts"] = counts.double().expand(*shape, 2)
        if count := model.noise.normals:
            feed["normals"] = torch.randn(*shape, count, dtype=torch.float32, **like).double()
        if count := model.noise.uniforms:
            feed["uniforms"] = torch.rand(*shape, count, dtype=torch.float64, **like)
        return feed

    def _view(self) -> EngineState:
        return EngineState(self._rows(), self._scalars, self._memory, self._exponents)

    def restore(self, example: int, snapshot: EngineState) -> None:
        self.example, self._memory = example, copied(snapshot.memory)
        self._rows().copy_(snapshot.rows)
        self._scalars.copy_(snapshot.scalars)
        self._exponents.copy_(snapshot.exponents)


def drifted(rows: Tensor, normals: Tensor, loss: Tensor) -> Tensor:
    """Orthonormal `rows` E after one example's drift: (1 − loss) E + √(1 − (1 − loss)²) U.

    U is made from `normals`, which have the shape of E. It is orthonormal, and orthogonal to E.
    """
    _, directions = gram_schmidt(normals - normals @ rows.mT @ rows)
    loss = loss[..., None]
    return (1 - loss) * rows + (loss * (2 - loss)).sqrt() * directions


def gram_schmidt(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Triangular L and orthonormal E with `rows` = L E. Torch's QR would wait for a GPU.

    A row that has nothing left, or has diverged, gets the direction 0, and so changes no other.
    """
    factor, directions = rows.new_zeros(*rows.shape[:2], rows.shape[1]), rows.clone()
    for a in range(rows.shape[1]):
        factor[:, a, a] = length = directions[:, a].norm(dim=-1)
        divisor = torch.threshold(length, _SHORTEST, torch.inf)
        directions[:, a].div_(divisor[:, None]).nan_to_num_(0.0)
        later, direction = directions[:, a + 1 :], directions[:, a, None]
        factor[:, a + 1 :, a] = along = (later * direction).sum(-1)
        later -= along[..., None] * direction
    return factor, directions


def bartlett(normals: Tensor, squares: Tensor) -> Tensor:
    """A factor of the Gram matrix of Gaussian rows, from `[..., rows, rows]` normals and χ²."""
    return normals.tril(-1) + torch.diag_embed(squares.sqrt())
