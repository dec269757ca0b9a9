"""The order of a finite set, and a training set's examples, as functions of their numbers.

Nothing is stored, so a run can resume anywhere. `compiled/sets.py` computes the same examples in
the same epochs, so a later fit may change the back end.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dynamics.example import Example
from ..dynamics.model import Model
from .base import EngineStart
from .compiled.random_numbers import replica_streams
from .hashing import Bits, advanced, mix, noise_stream, sfc64, shifted, word

GENERATORS = 8  # of SFC64 for one input; few enough to keep their state in a kernel's registers
PAIRS_AT_ONCE = 32  # of normals
SEGMENT = 2048  # components of an input; then the generators start anew, to keep torch's loop short
_NUMBERS_AT_ONCE = 2**20


class Epochs(NamedTuple):
    """The numbers that order a set. To a shuffle, an example's number has a high and a low part."""

    size: Any
    origin: Any  # the number of the example with which the first epoch began
    low_bits: Any
    low_mask: Any
    highs: Any  # how many values the high part has
    rounds: Any

    @staticmethod
    def of(model: Model, start: EngineStart) -> "Epochs":
        size = model.inputs.set_size
        bits = max(2, (size - 1).bit_length())
        low = bits // 2
        # Short parts mix slowly, so they get more rounds.
        rounds = max(3, math.ceil(12 / low))
        return Epochs(size, start.epoch_origin, low, 2**low - 1, -(-size >> low), rounds)

    def place(self, example: Any) -> Any:
        """How many examples of its epoch come before this one."""
        return (example - self.origin) % self.size

    def shuffle_key(self, stream: Bits, example: Bits) -> Bits:
        return word(mix(stream ^ 2), example - self.place(example))

    def shuffle_round(self, key: Bits, index: Bits | int, number: Bits) -> Bits:
        """One round of a Feistel network, which permutes a few more numbers than the set has.

        A shuffle repeats all its `rounds` until the number lies in the set.
        """
        key, high = advanced(key, index << 40), number >> self.low_bits
        low = (number + word(key, 2 * high)) & self.low_mask
        high = high + shifted(shifted(word(key, 2 * low + 1), 32) * self.highs, 32)
        return ((high - (high >= self.highs) * self.highs) << self.low_bits) | low


def streams_of_sets(start: EngineStart) -> np.ndarray:
    """Each replica's key for its training set and its shuffles, on every back end."""
    return replica_streams(start.seed, "set", start.replicas).view(np.int64)


def label_stream(key: Bits, kind: str) -> Bits:
    """The key whose word j makes the j-th "normal" or "uniform" of an example's label noise."""
    return word(noise_stream(key), ("normal", "uniform").index(kind))


class TorchSet:
    """The replicas' finite sets in torch operations. Examples' numbers are `[count, replicas]`."""

    def __init__(self, model: Model, start: EngineStart) -> None:
        self._model, self._epochs = model, Epochs.of(model, start)
        self._streams = torch.from_numpy(streams_of_sets(start)).to(model.device)

    def in_epochs(self, examples: Tensor) -> Tensor:
        """The number in the set of each of a run's `examples`, `[count, 1]`."""
        epochs = self._epochs
        numbers = epochs.place(examples).repeat(1, len(self._streams))
        keys = epochs.shuffle_key(self._streams, examples)
        is_due = torch.full_like(numbers, self._model.inputs.order == "shuffled", dtype=torch.bool)
        while is_due.any():
            own, own_keys = numbers[is_due], keys[is_due]
            for index in range(epochs.rounds):
                own = epochs.shuffle_round(own_keys, index, own)
            numbers[is_due] = own
            is_due = numbers >= epochs.size
        return numbers

    def inputs(self, numbers: Tensor) -> Tensor:
        """`[count, replicas, N]`, in float64."""
        if (data := self._model.inputs.data) is not None:
            return data[numbers].double()
        return _white_inputs(word(self._streams, numbers), self._model.size).double()

    def views(self, numbers: Tensor) -> Tensor:
        """Which teacher labels each example of a training set."""
        pick = _uniform(noise_stream(word(self._streams, numbers)))
        return self._model.views.pick(numbers, pick).long()

    def label_noise(self, numbers: Tensor, kind: str) -> Tensor:
        """The "normal" or "uniform" numbers behind a training set's labels."""
        keys = label_stream(word(self._streams, numbers), kind)[..., None]
        count = self._model.label_noise_width(kind)
        words = word(keys, torch.arange(count, device=keys.device))
        if kind == "uniform":
            return _uniform(words)
        return _normal_pair((words >> 32).int(), words.int())[0].double()

    def examples(self, weight: Tensor, numbers: range) -> Example:
        """These examples of a training set, `[replicas, count, ...]`.

        `weight` is `[points, replicas, rows, N]`, and the `field` has that axis of points too.
        """
        model, parts = self._model, []
        at_once = max(1, _NUMBERS_AT_ONCE // (len(self._streams) * model.size))
        for own in torch.arange(numbers.start, numbers.stop, device=model.device).split(at_once):
            own = own[:, None].expand(-1, len(self._streams))
            x, shown = self.inputs(own), model.views.of(model.fixed_rows)
            if len(shown) == 1:
                fixed = x @ shown[0].T
            else:
                fixed = torch.einsum("crun,crn->cru", shown[self.views(own)], x)
            part = {
                # One product for each point, so that its bits do not depend on the other points.
                "field": torch.stack([x.transpose(0, 1) @ rows.mT for rows in weight]),
                "fixed_field": fixed.transpose(0, 1),
                "normals": self.label_noise(own, "normal").transpose(0, 1),
                "uniforms": self.label_noise(own, "uniform").transpose(0, 1),
            }
            if (labels := model.read_inputs(x.flatten(0, 1), 0).get("label")) is not None:
                part["label"] = labels.unflatten(0, own.shape).transpose(0, 1)
            parts.append(part)
        joined = {name: torch.cat([part[name] for part in parts], -2) for name in parts[0]}
        return Example(scalars=weight.new_empty(0), **joined)


def _uniform(bits: Tensor) -> Tensor:
    return (shifted(bits, 12).double() + 0.5) * 2.0**-52


def _normal_pair(high: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    """Two float32 normals from two random int32s, as `compiled/random_numbers.py` makes them."""
    u = (high & (2**31 - 1)).float().mul_(2.0**-31).add_(2.0**-32)
    radius = u.log_().mul_(-2).sqrt_().copysign_(high)
    angle = low.float().mul_(math.pi / 2 * 2.0**-31)
    return angle.cos().mul_(radius), angle.sin_().mul_(radius)


def _white_inputs(keys: Tensor, size: int) -> Tensor:
    """`size` float32 normals for each key, as `compiled/inputs.py` makes them."""
    seeds = torch.arange(-(-size // SEGMENT) * 3 * GENERATORS, device=keys.device)
    states = word(keys[..., None], seeds).unflatten(-1, (-1, 3, GENERATORS))
    a, b, c = states.movedim(-2, 0).contiguous()
    rounds, words = -(-min(size, SEGMENT) // (2 * PAIRS_AT_ONCE)), []
    for step in range(1, 1 + rounds * PAIRS_AT_ONCE // GENERATORS):
        bits, a, b, c = sfc64(a, b, c, step)
        words.append(bits)
    halves = torch.cat(words, -1).view(torch.int32).unflatten(-1, (rounds, 2, PAIRS_AT_ONCE))
    return torch.stack(_normal_pair(*halves.unbind(-2)), -2).flatten(keys.ndim)[..., :size]
