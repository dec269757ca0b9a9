"""The combinations of `tests/differential`, on the fused kernel, against the plain simulator.

So a feature that gets a line in `features.py` is run here too.
"""

import pytest
import test_differential as differential
import torch

import torchonline as to


def on_gpu(value):
    if isinstance(value, dict):
        return {name: on_gpu(part) for name, part in value.items()}
    return value.to("cuda") if isinstance(value, torch.nn.Module) else value


class GpuTrainer(to.Trainer):
    def __init__(self, *arguments, **options):
        super().__init__(*map(on_gpu, arguments), **on_gpu(options))

    def fit(self, t_max, **options):
        result = super().fit(t_max, **on_gpu(options))
        assert result.settings[-1]["device"] == "cuda"
        return result


def with_every_option():
    """The numbers of few combinations that between them have all that the fused kernel takes."""
    left = {
        number: {(name, str(x)) for name, x in vars(c).items() if name not in ("size", "replicas")}
        for number, c in enumerate(differential.COMBINATIONS)
        if c.path == ("overlap", "compiled")
    }
    while any(left.values()):
        yield (best := max(left, key=lambda number: len(left[number])))
        left = {number: options - left[best] for number, options in left.items()}


@pytest.mark.parametrize("number", list(with_every_option()))
def test_the_fused_kernel_agrees_with_the_plain_simulator(number, monkeypatch):
    monkeypatch.setattr(to, "Trainer", GpuTrainer)
    differential.test_the_library_agrees_with_the_plain_simulator(number)
