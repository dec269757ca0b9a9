"""The weights engine in torch operations: the plain dynamics, which can run every model."""

import torch
from torch import Tensor

from ..._support.reproducibility import next_seed
from ...dynamics.example import Example
from ...dynamics.layout import as_slice
from ...dynamics.model import Model
from ..base import EngineStart
from ..sets import TorchSet
from .engine import TorchEngine, drifted
from .graphs import Feed


class TorchWeights(TorchEngine):
    """The weights engine with the torch back end."""

    name = "weights"

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        return None

    @classmethod
    def bytes_per_replica(cls, model: Model) -> int:
        return 8 * model.size * ((12 if model.changes_weights else 4) * model.rows + 2)

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        self._weight = self._radii.new_empty(start.replicas, model.rows, model.size)
        self._fixed = self.form.fixed
        self._set = TorchSet(model, start)
        self._begin()

    def _draw_inputs(self, length: int, generator: torch.Generator, view: Tensor) -> Feed:
        inputs, shape = self.model.inputs, (length, self.start.replicas)
        if inputs.mixture is not None:
            x = inputs.mixture.around(view, generator)
        elif inputs.set_size:  # only the examples' numbers, which `_draw_block` looks up
            x = torch.randint(inputs.set_size, shape, generator=generator, device=view.device)
        elif self.form.deviations is not None:
            normals = self._weight.new_empty(*shape, inputs.size, dtype=inputs.dtype)
            x = normals.normal_(generator=generator) * self.form.deviations
        else:
            x = inputs.sample(length * self.start.replicas, generator).double().unflatten(0, shape)
        feed = {"x": x, "view": view}
        if self.model.why_needs_inputs is not None:
            feed["seed"] = next_seed(generator) + torch.arange(length, device="cpu")
        if count := len(self.model.row_layout.drifting):
            normals = self._weight.new_empty(*feed["x"].shape[:2], count, self.model.size)
            feed["drift_normals"] = normals.normal_(generator=generator)
        return feed

    def _draw_block(self, index: int) -> Feed:
        feed, model, inputs = super()._draw_block(index), self.model, self.model.inputs
        if not inputs.set_size:
            return feed
        numbers, length = feed["x"], self._block_length
        if inputs.order != "random":
            examples = torch.arange(length, device=model.device) + self.start.example
            numbers = self._set.in_epochs(examples[:, None] + index * length)
        feed["x"] = self._set.inputs(numbers)
        if inputs.labels is not None:
            feed["fixed_field"] = inputs.labels[numbers]
        if inputs.has_generated_set:
            feed["view"] = self._set.views(numbers)
            for kind in ("normal", "uniform"):
                if columns := model.noise.of_labels(kind):
                    feed[f"{kind}s"][..., as_slice(columns)] = self._set.label_noise(numbers, kind)
        return feed

    def examples_of_set(self, weight: Tensor, numbers: range) -> Example:
        return self._set.examples(weight, numbers)

    def _fields(self, feed: Feed) -> dict[str, Tensor | None]:
        model, weight, x = self.model, self._weight, feed["x"]
        seen = self.form.seen(weight) if "Q" in model.reads or "R" in model.reads else weight
        return {
            "field": (weight @ x[..., None])[..., 0],
            "fixed_field": feed["fixed_field"] if "fixed_field" in feed else self._shown(feed),
            "Q": seen.square().sum(-1) if "Q" in model.reads else None,
            "R": self._overlaps(seen),
            "weight": weight,
            "x": x,
            **(model.read_inputs(x, int(feed["seed"])) if "seed" in feed else {}),
        }

    def _shown(self, feed: Feed) -> Tensor:
        """The fields of the fixed rows that this example shows."""
        shown, x = self.model.views.of(self._fixed), feed["x"]
        shown = shown[feed["view"]] if len(shown) > 1 else shown
        return x @ shown[0].T if len(shown) == 1 else (shown @ x[..., None])[..., 0]

    def _add(self, feed: Feed, change: Tensor) -> None:
        if self.model.changes_weights:
            self._weight.add_(change)
        else:
            self._weight.addcmul_(change[..., None], feed["x"][:, None], value=1 / self.model.size)

    def _drift(self, feed: Feed, loss: Tensor) -> None:
        rows = self._weight[:, self.model.row_layout.drifting.start :]
        rows.copy_(drifted(rows, feed["drift_normals"], loss))

    def _rows(self) -> Tensor:
        return self._weight
