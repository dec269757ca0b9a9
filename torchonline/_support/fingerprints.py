"""Comparing tensors, exactly or through a few numbers that can be stored."""

import torch
from torch import Tensor


def fingerprint(value: Tensor) -> Tensor:
    """A tensor's norm, four projections and size. Unlike a hash, these tolerate rounding."""
    flat = value.detach().flatten().double().nan_to_num(0, 0, 0)
    phases = torch.arange(len(flat), dtype=torch.float64, device=flat.device)
    waves = [flat @ torch.cos(step * phases + 1) for step in (0.0, 0.7, 1.9, 2.9)]
    return torch.stack([flat.norm(), *waves, flat.new_tensor(len(flat))]).cpu()


def same_fingerprint(a: Tensor, b: Tensor) -> bool:
    """Whether two fingerprints are of the same tensor, up to another machine's rounding."""
    return bool(a[-1] == b[-1] and ((a - b).abs() <= 1e-6 * a[0]).all())


def same_values(before: Tensor | None, now: Tensor | None) -> bool:
    """Whether two tensors are exactly equal, on any devices. NaN equals NaN."""
    if before is None or now is None:
        return before is now
    return before.shape == now.shape and torch.allclose(now.to(before), before, 0, 0, True)
