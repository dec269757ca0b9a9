"""A user's optimiser takes the steps that it takes in a plain torch loop, or is refused."""

import copy

import numpy as np
import pytest
import torch
from problems import StopAt, linear
from torch.optim import Adam, Optimizer

import torchonline as to


class Untidy(Optimizer):
    """Keeps something in every place that an optimiser has."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "first": True})
        (self.p,) = self.param_groups[0]["params"]
        self.start, self.rates, self.name = self.p.clone(), [], "untidy"
        self.by_tensor, self.by_id, self.table = {}, {}, np.array([1.0, 0.5])

    @torch.no_grad()
    def step(self):
        group, p = self.param_groups[0], self.p
        k = group["count"] = group.get("count", 0) + 1
        group["lr"] *= 0.5 if group.pop("first", False) else 0.98
        self.state["steps"] = self.state.get("steps", 0) + 2
        self.rates.append(self.table[k % 2])
        self.start.lerp_(p, 0.1)
        self.by_tensor[p] = 0.5 * self.by_tensor.get(p, 0) + p.grad
        self.by_id[id(p)] = 0.9 * self.by_id.get(id(p), 1) + p.grad.square().mean(1, keepdim=True)
        p.sums = getattr(p, "sums", 0) + 0.01 * p.grad
        self.state[p].setdefault("past", [torch.zeros_like(p)])[0].add_(p.grad, alpha=0.01)
        direction = self.by_tensor[p] / self.by_id[id(p)].sqrt() + p.sums + self.state[p]["past"][0]
        rate = group["lr"] * sum(self.rates[-3:]) * (1 + 1 / self.state["steps"])
        p.sub_(rate * direction + 0.01 * (p - self.start) * p.dim())


class Lookahead(Optimizer):
    def __init__(self, params, lr):
        super().__init__(params := list(params), {})
        self.inner = Adam(params, lr=lr)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.inner, 5, 0.7)
        self.slow = [p.detach().clone() for p in params]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.schedule.step()
        if self.schedule.last_epoch % 3 == 0:
            for slow, p in zip(self.slow, self.param_groups[0]["params"], strict=True):
                p.data.copy_(slow.lerp_(p, 0.5))


@pytest.mark.parametrize("optimizer", [Untidy, Lookahead])
def test_each_replica_goes_on_as_in_a_plain_loop(optimizer, tmp_path, without_pictures):
    start, teacher = linear(8, 2, dtype=torch.float64)
    shown = []

    class Showing(to.TorchOptimizer):
        def update(self, weight, x, s, state):
            if len(x) == 3:  # not the checks' batch
                shown.append(x.clone())
            return super().update(weight, x, s, state)

    for stop in (1.5, 9):  # the second run goes on from the first one's checkpoints
        trainer = to.Trainer(
            copy.deepcopy(start), teacher, Showing(optimizer, lr=0.02), replicas=3, seed=1,
            log_dir=tmp_path, resume=True, callbacks=[StopAt(stop)],
        )  # fmt: skip
        trainer.fit(1, times=2)
        result = trainer.fit(2, times=3)
    assert len(shown) == 16
    for replica in range(3):
        plain = copy.deepcopy(start)
        stepper = optimizer(plain.parameters(), lr=0.02)
        for inputs in shown:
            stepper.zero_grad()
            (0.5 * (teacher(inputs[replica]) - plain(inputs[replica])).square().sum()).backward()
            stepper.step()
        overlaps = (plain.weight @ teacher.weight.T).detach().numpy()
        np.testing.assert_allclose(result.simulation.R_matrix[replica, -1], overlaps, atol=1e-10)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda self, p: p.div_(p.norm()), "mix the replicas"),
        (lambda self, p: p.sub_(p.mean(0)), "mix the replicas"),
        (lambda self, p: p.sub_(p.square().sum(-1).max()), "mix the replicas"),
        (lambda self, p: p[0].zero_(), "mix the replicas"),
        (lambda self, p: next(self.counter), "self.counter, which holds a range_iterator"),
        (lambda self, p: self.array.fill(1), "self.array, which holds a ndarray"),
        (lambda self, p: setattr(self, "cache", {p: 1}), "self.cache"),
        (lambda self, p: self.state[p].update(view=p.data), "copies of tensors"),
    ],
)
def test_what_cannot_be_right_is_refused_however_late_it_comes(late, message):
    class Late(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params, lr=0.01)
            self.steps, self.counter, self.array = 0, iter(range(9)), np.zeros(2)

        def step(self):
            super().step()
            self.steps += 1
            if self.steps == 6:
                late(self, self.param_groups[0]["params"][0])

    with pytest.raises((TypeError, ValueError), match=message):
        to.Trainer(*linear(8, 2), to.TorchOptimizer(Late), replicas=2).fit(1, times=2)
