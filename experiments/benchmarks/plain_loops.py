"""The loops that a researcher would write by hand in torch.

Each returns CPU seconds for one example.
"""

import math
import time

import torch


def ensemble_perceptron(examples: int = 30_000, n: int = 2000, count: int = 10) -> float:
    """Perceptron rule with teachers in turn, eta = 0.2, R_B = 0.7, q = 0.49."""
    truth = torch.randn(n) / n**0.5
    teachers = list(truth * torch.where(torch.rand(count, n) < 0.15, -1.0, 1.0))
    student = torch.randn(n) / n**0.5
    start = time.process_time()
    for m in range(examples):
        x = torch.randn(n)
        label = 1.0 if float(teachers[m % count] @ x) >= 0 else -1.0
        if float(student @ x) * label <= 0:
            student.add_(x, alpha=0.2 * label / n)
    return (time.process_time() - start) / examples


def double_node_perturbation(examples: int = 15_000, n: int = 1000, outputs: int = 8) -> float:
    """DNP with eta = 0.05 and both noise variances 0.01."""
    teacher, student = torch.randn(2, outputs, n) / n**0.5
    start = time.process_time()
    for _ in range(examples):
        x = torch.randn(n)
        error = teacher @ x - student @ x
        noise = 0.1 * torch.randn(2, outputs)
        perturbed, baseline = (error - noise).square().sum(1).tolist()
        student.addr_(noise[0], x, alpha=-0.05 / 0.01 * 0.5 * (perturbed - baseline) / n)
    return (time.process_time() - start) / examples


def erf_committee(examples: int = 15_000, n: int = 1000) -> float:
    """Four erf units learn from two, with a hand-written gradient and eta = 0.5."""
    # With the √2 of erf(u/√2) in the weights, the loop need not divide by it.
    teacher, student = (torch.randn(units, n) / (2 * n) ** 0.5 for units in (2, 4))
    step = 0.5 / n / math.sqrt(math.pi)
    start = time.process_time()
    for _ in range(examples):
        x = torch.randn(n)
        field = student @ x
        error = float(torch.erf(teacher @ x).sum()) - float(torch.erf(field).sum())
        student.addr_(torch.exp(-field * field), x, alpha=step * error)
    return (time.process_time() - start) / examples
