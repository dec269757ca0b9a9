"""The weights engine in torch operations: the plain dynamics, which every problem can run on."""

import torch
from torch import Tensor

from ..._support.seeds import next_seed
from ...dynamics.law import Law
from ..base import Start
from .graphs import Feed
from .stepper import TorchEngine


class TorchWeights(TorchEngine):
    name = "weights"

    @classmethod
    def unsupported(cls, law: Law) -> str | None:
        return None

    @classmethod
    def bytes_per_replica(cls, law: Law) -> int:
        return 8 * law.size * ((12 if law.changes_weights else 4) * law.rows + 2)

    def __init__(self, law: Law, start: Start) -> None:
        super().__init__(law, start, law.size)
        self._weight = start.weight.new_empty(start.replicas, law.rows, law.size)
        self._fixed = law.fixed_rows
        self._begin()

    def _draw_inputs(self, length: int, generator: torch.Generator, view: Tensor) -> Feed:
        inputs = self.law.inputs.sample(length * self.start.replicas, generator)
        feed = {"x": inputs.double().unflatten(0, (length, -1)), "view": view}
        if self.law.why_needs_inputs is not None:
            feed["seed"] = next_seed(generator) + torch.arange(length, device="cpu")
        return feed

    def _fields(self, feed: Feed) -> dict[str, Tensor | None]:
        law, weight, x = self.law, self._weight, feed["x"]
        shown = law.views.of(self._fixed)
        shown = shown[feed["view"]] if len(shown) > 1 else shown
        return {
            "field": (weight @ x[..., None])[..., 0],
            "fixed_field": x @ shown[0].T if len(shown) == 1 else (shown @ x[..., None])[..., 0],
            "Q": weight.square().sum(-1) if "Q" in law.reads else None,
            "R": (weight * self._fixed[: law.rows]).sum(-1) if "R" in law.reads else None,
            "weight": weight,
            "x": x,
            **(law.read_inputs(x, int(feed["seed"])) if "seed" in feed else {}),
        }

    def _add(self, feed: Feed, change: Tensor) -> None:
        if self.law.changes_weights:
            self._weight.add_(change)
        else:
            self._weight.addcmul_(change[..., None], feed["x"][:, None], value=1 / self.law.size)

    def _rows(self) -> Tensor:
        return self._weight
