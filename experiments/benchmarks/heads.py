"""Students with a head and cross-entropy beside their plain autograd loop, on one thread."""

import time

import torch
import torch.nn.functional as F
from torch import nn

import torchonline as to

from .timing import Job, fit_seconds, medians

UNITS, CLASSES, ETA, REPLICAS = 4, 3, 0.5, 16
# The hidden units of the head, N, the examples of each replica, and the recorded points.
ROWS = {
    "softmax": (0, 1000, 1_000_000, 201),
    "softmax, 2 points": (0, 1000, 500_000, 2),
    "softmax, 2 points, N = 10⁵": (0, 100_000, 500_000, 2),
    "8 hidden units, 2 points": (8, 1000, 200_000, 2),
    "248 hidden units, 2 points": (248, 1000, 10_000, 2),
}


def cross_entropy(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(output, target, reduction="none")


def classes(hidden: int, n: int) -> Job:
    head: nn.Module = nn.Linear(UNITS, CLASSES)
    if hidden:
        head = nn.Sequential(nn.Linear(UNITS, hidden), nn.Tanh(), nn.Linear(hidden, CLASSES))
    teacher = to.Teacher(n, CLASSES, head=nn.Softmax(-1))
    rule = to.GradientRule(ETA, readout_eta=ETA, loss=cross_entropy)
    return to.Student(n, UNITS, head=head), teacher, rule


def plain_loop(hidden: int, n: int) -> float:
    """Seconds for one example, with autograd and torch's SGD."""
    student, teacher, _ = classes(hidden, n)
    truth, model = teacher.weight.detach(), nn.Sequential(nn.Linear(n, UNITS, False), student.head)
    optimizer, examples = torch.optim.SGD(model.parameters(), lr=ETA / n), 1000
    start = time.process_time()
    for _ in range(examples):
        x = torch.randn(n)
        optimizer.zero_grad()
        F.cross_entropy(model(x), (truth @ x).softmax(-1)).backward()
        optimizer.step()
    return (time.process_time() - start) / examples


def compare(hidden: int, n: int, examples: int, times: int) -> list[float]:
    """Seconds for one example and replica, of the plain loop and of a whole `fit`."""

    def ours(examples: int = examples, times: int = times) -> float:
        return fit_seconds(classes(hidden, n), examples, times, replicas=REPLICAS) / examples

    ours(1, 2)  # compiles
    return medians(lambda: plain_loop(hidden, n), lambda: ours() / REPLICAS, rounds=3)


def main() -> None:
    torch.set_num_threads(1)
    print("| head | parameters | examples | plain loop, ns | `fit`, ns | speed-up |")
    print("|---" * 6 + "|")
    for name, (hidden, n, examples, times) in ROWS.items():
        plain, ours = compare(hidden, n, examples, times)
        count = sum(x.numel() for x in classes(hidden, n)[0].head.parameters())
        cells = f"{count:,} | {examples:,} | {plain * 1e9:,.0f} | {ours * 1e9:,.0f}"
        print(f"| {name} | {cells} | {plain / ours:,.0f}× |", flush=True)
