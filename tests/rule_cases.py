"""Users' rules with slow variables, coupled units and episodes, which several tests share."""

from dataclasses import dataclass

import torch

import torchonline as to


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


@dataclass(frozen=True)
class AdaGrad(to.Rule):
    """Gradient descent, with one accumulator for each unit."""

    eta: float

    def initial_state(self, units):
        return torch.ones(units)

    def modulation(self, s):
        return self.eta * (s.target - s.output) * s.slope / s.state.sqrt()

    def state_change(self, s):
        return ((s.target - s.output) * s.slope) ** 2


@dataclass(frozen=True)
class Decorrelating(to.Rule):
    """Gradient descent, with a penalty on |W Wᵀ − 1|² and Sanger's deflation."""

    eta: float
    penalty: float = 0.3
    deflation: float = 0.1

    def modulation(self, s):
        return self.eta * (s.target - s.output) * s.slope

    def mixing(self, s):
        excess = s.Q_matrix - torch.diag_embed(torch.ones_like(s.field))
        return -self.penalty * excess.tanh() - self.deflation * outer(s.field, s.field).tril()


@dataclass(frozen=True)
class Rewarded(to.EpisodeRule):
    """Patel et al.'s perceptron, which learns from the episodes without a mistake."""

    eta: float
    length: int = 4

    def modulation(self, s):
        return self.eta * s.output * (s.output * s.target > 0).all(-2, keepdim=True)


@dataclass(frozen=True)
class AllAtOnce(AdaGrad, Decorrelating, to.EpisodeRule):
    """Slow variables, mixing, `s.Q_matrix`, episodes and a named draw in one rule."""

    length: int = 3

    def modulation(self, s):
        return (s.rand(1, "gate") < 0.8) * super().modulation(s).cumsum(-2)

    def shrinkage(self, s):
        return 0.2 * (s.rand(1, "gate") < 0.8)
