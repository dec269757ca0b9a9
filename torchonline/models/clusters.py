"""A task whose inputs come in Gaussian clusters, each with its own label."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._support import arguments
from .covariance import LARGEST_VARIANCE


@dataclass(frozen=True, eq=False)
class Mixture:
    """Checked clusters, in float64."""

    means: Tensor  # [clusters, N]
    labels: Tensor  # [clusters, outputs]
    priors: Tensor  # [clusters], with the sum 1
    variances: Tensor  # [clusters]

    @cached_property
    def deviations(self) -> Tensor:
        return self.variances.sqrt()

    @cached_property
    def bounds(self) -> Tensor:
        """A uniform number picks the first cluster whose bound is above it. The last is 1."""
        sums = self.priors.cumsum(0)
        return sums / sums[-1]

    def on_host(self) -> list[np.ndarray]:
        """The labels, priors and variances."""
        return [part.cpu().numpy() for part in (self.labels, self.priors, self.variances)]

    def pick(self, uniforms: Tensor) -> Tensor:
        return torch.searchsorted(self.bounds, uniforms, right=True)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """The numbers of random clusters."""
        like = self.priors
        return self.pick(
            torch.rand(shape, generator=generator, dtype=like.dtype, device=like.device)
        )

    def around(self, clusters: Tensor, generator: torch.Generator | None) -> Tensor:
        """An input from each of these clusters, `[..., N]`."""
        means = self.means[clusters]
        normals = torch.empty_like(means).normal_(generator=generator)
        return means.addcmul_(self.deviations[clusters, None], normals)


class Clusters(nn.Module):
    """A Gaussian mixture with labels, in the place of a teacher: x = means[c] + √variances[c] z.

    Each example comes from cluster c with the chance `priors[c]`, and its target is `labels[c]`.
    The arguments are copied into float64 buffers of the same names.

    Args:
        means: `[clusters, N]`, each with a length of about 1. The noise z has the length √N.
        labels: `[clusters]` or `[clusters, outputs]`. They are targets, never class numbers: for
            sign outputs they are ±1, and for several classes a row such as `[0, 1, 0]`.
        priors: a weight for each cluster, such as a count. None makes them equal.
        variances: the noise's variance in each direction: one number, or one for each cluster.
    """

    means: Tensor
    labels: Tensor
    priors: Tensor
    variances: Tensor

    def __init__(self, means: Any, labels: Any, *, priors: Any = None, variances: Any = 1.0):
        super().__init__()
        device = means.device if isinstance(means, Tensor) else arguments.device(None)
        for name, value in vars(_checked(means, labels, priors, variances, device)).items():
            self.register_buffer(name, value)

    @property
    def in_features(self) -> int:
        return self.means.shape[-1]

    def sample(self, count: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """`[count, N]` inputs and their `[count, outputs]` labels, in float64.

        They are drawn on the device of `generator`, and returned on that of the module.
        """
        device = self.means.device
        mixture = mixture_of(self, device if generator is None else generator.device)
        clusters = mixture.draw((arguments.integer("count", count),), generator)
        return mixture.around(clusters, generator).to(device), mixture.labels[clusters].to(device)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, clusters={len(self.means)}"


def mixture_of(clusters: Clusters, device: torch.device) -> Mixture:
    """The checked copy of the module's buffers, as they are now."""
    return _checked(clusters.means, clusters.labels, clusters.priors, clusters.variances, device)


def _checked(means: Any, labels: Any, priors: Any, variances: Any, device: torch.device) -> Mixture:
    if isinstance(means, list | tuple) and all(isinstance(row, Tensor) for row in means):
        means = [row.detach().cpu().double().numpy() for row in means]
    means = arguments.array("means", means)
    if means.ndim != 2 or not means.size:
        raise ValueError(
            f"means must have the shape [clusters, in_features], got {list(means.shape)}. "
            "Join vectors with torch.stack."
        )
    count, labels = len(means), arguments.array("labels", labels)
    if labels.ndim not in (1, 2) or len(labels) != count or not labels.size:
        raise ValueError(
            f"labels must have the shape [{count}] or [{count}, outputs], with a target for each "
            f"of the {count} clusters; got {list(labels.shape)}."
        )
    priors = np.ones(count) if priors is None else _of_each("priors", priors, count)
    if not priors.any():
        raise ValueError("priors are all 0; at least one cluster needs a positive weight.")
    if not arguments.shape(variances):
        variances = [arguments.number("variances", variances, 0)] * count
    variances = _of_each("variances", variances, count)
    if variances.max() > LARGEST_VARIANCE:
        raise ValueError(f"variances must be at most {LARGEST_VARIANCE:g}; rescale them.")
    if abs(priors.sum() - 1) > 1e-14:  # so that checking them again changes no bit
        priors = priors / priors.max()
        priors /= priors.sum()
    parts = means, labels.reshape(count, -1), priors, variances
    return Mixture(*(torch.from_numpy(np.ascontiguousarray(part)).to(device) for part in parts))


def _of_each(name: str, value: Any, count: int) -> np.ndarray:
    numbers = arguments.array(name, value)
    if numbers.shape != (count,):
        raise ValueError(
            f"{name} must have one number for each of the {count} clusters, got the shape "
            f"{list(numbers.shape)}."
        )
    if numbers.min() < 0:
        raise ValueError(
            f"{name} must not be negative, got {numbers.min():g} for cluster {numbers.argmin()}."
        )
    return numbers
