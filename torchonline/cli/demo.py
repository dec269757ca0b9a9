"""Both papers' headline experiments."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ..models import EnsembleTeachers, Student, Teacher
from ..rules import DNP, SNP, Hebbian, PerceptronRule, Rule
from ..training.trainer import Trainer

_REPLICAS, _T_MAX = 16, 50
_HEADER = """\
                                  eps_g at the end    gap to the theory, over time
run                        N  simulation    theory    largest   rms in errors     time"""


def _experiments(
    device: torch.device,
) -> Iterator[tuple[str, Student, Teacher | EnsembleTeachers, Rule]]:
    generator = torch.Generator().manual_seed(0)
    for name, rule in (
        ("utsumi-perceptron", PerceptronRule(0.2)),
        ("utsumi-hebbian", Hebbian(1.0)),
    ):
        truth = Teacher(2000, generator=generator, device=device)
        teachers = EnsembleTeachers(truth, 10, cosine=0.7, mutual_cosine=0.49, generator=generator)
        yield name, Student(2000, generator=generator, device=device), teachers, rule
    for name, units, perturbing in (
        ("hara-snp", 3, SNP(0.1, 0.01)),
        ("hara-dnp", 5, DNP(0.1, 0.01)),
    ):
        student, teacher = (
            kind(1000, units, activation="linear", generator=generator, device=device)
            for kind in (Student, Teacher)
        )
        yield name, student, teacher, perturbing  # type: ignore[misc]


def run_demo(log_dir: Path, device: torch.device) -> None:
    print(f"{_REPLICAS} replicas each, to t = {_T_MAX}. The first run also compiles.\n")
    print(_HEADER)
    for seed, (name, student, teacher, rule) in enumerate(_experiments(device)):
        began = time.perf_counter()
        trainer = Trainer(
            student, teacher, rule, replicas=_REPLICAS, seed=seed, log_dir=log_dir / name,
            theory="analytic",
        )  # fmt: skip
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The log_dir .* is taken")  # the table names the run
            result = trainer.fit(_T_MAX)
        assert result.theory is not None and result.log_dir is not None
        measured, predicted = result.simulation.eps_g.values[:, 1:], result.theory.eps_g.values[1:]
        gap = np.abs(measured.mean(0) - predicted)
        errors = gap / (measured.std(0, ddof=1) / _REPLICAS**0.5)
        print(
            f"{result.log_dir.name:22}{student.in_features:6}{measured[:, -1].mean():12.5f}"
            f"{predicted[-1]:10.5f}{gap.max():11.5f}{np.sqrt(np.mean(errors**2)):16.1f}"
            f"{time.perf_counter() - began:7.1f} s",
            flush=True,
        )
    print("\nAn rms gap near 1 standard error of the replica mean is what chance alone gives.")
