"""The exact mean Gram matrix of linear units at finite N, without any of the library's code.

An example adds f x/N to some vectors, where f = A · fields + noise. For Gaussian x,
⟨(a·x)(b·x)|x|²⟩ = (N + 2) a·b, so the second moments close.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

import torchonline as to

ETA, TUTOR_ETA, LABEL_NOISE, TUTOR_NOISE = 0.6, 0.9, 0.2, 0.1
TRUTH, TUTOR, STUDENT, VELOCITY, AVERAGE, SUM, TUTOR_SUM = range(7)
START = {"tutor": (0.3, 1.2), "student": (-0.2, 0.8)}  # R_J and Q, with the truth's T = 1


@dataclass(frozen=True)
class Case:
    size: int = 20
    has_tutor: bool = False
    drift: float = 0.0
    batch: int = 1
    beta: float = 0.0
    rate: float = 0.0
    decay: float = 0.0

    def times_larger(self, factor):
        """The same theory at a larger N."""
        if self.batch > 1:
            return replace(self, size=factor * self.size, batch=factor * self.batch)
        beta = 1 - (1 - self.beta) / factor if self.beta else 0.0
        return replace(self, size=factor * self.size, beta=beta)

    def modules(self):
        """The arguments of `Trainer` and `solve`."""
        like = {"activation": "linear", "dtype": torch.float64}
        truth = to.Teacher(self.size, noise_var=LABEL_NOISE, drift=self.drift, **like)
        tutor, student = (to.Student(self.size, noise_var=x, **like) for x in (TUTOR_NOISE, 0.0))
        for module, row in zip((truth, tutor, student), starting_rows(), strict=False):
            module.weight.data.zero_()[0, :3] = torch.from_numpy(row)
        rule = to.WeightDecay(to.GradientRule(ETA), self.decay)
        rule = to.Momentum(rule, self.beta) if self.beta else rule
        rule = to.Averaged(rule, self.rate) if self.rate else rule
        options = {"batch_size": self.batch}
        if not self.has_tutor:
            return (student, truth, rule), options
        rules = {"tutor": to.GradientRule(TUTOR_ETA), "student": rule}
        options["learns_from"] = {"student": "tutor"}
        return ({"tutor": tutor, "student": student}, truth, rules), options


def starting_rows():
    rows = np.zeros((7, 3))
    rows[TRUTH, 0] = 1
    for row, (cosine, Q) in zip((TUTOR, STUDENT), START.values(), strict=True):
        rows[row, [0, row]] = Q**0.5 * cosine, (Q * (1 - cosine**2)) ** 0.5
    rows[AVERAGE] = rows[STUDENT]
    return rows


def errors(case, times):
    """`[t, 3]`: the mean eps_g of the tutor, the student and the student's average."""
    n, beta, eye = case.size, case.beta, np.eye(7)
    A, noise = np.zeros((7, 7)), np.zeros((7, 2))  # the noise of the label, and of the tutor
    A[TUTOR_SUM], noise[TUTOR_SUM] = TUTOR_ETA * (eye[TRUTH] - eye[TUTOR]), [TUTOR_ETA, -TUTOR_ETA]
    A[SUM] = ETA * (eye[TUTOR if case.has_tutor else TRUTH] - eye[STUDENT])
    noise[SUM, int(case.has_tutor)] = ETA
    noise = noise * [LABEL_NOISE, TUTOR_NOISE] @ noise.T

    end = eye.copy()
    end[VELOCITY] = beta * eye[VELOCITY] + eye[SUM]
    end[STUDENT] = (1 - case.decay * case.batch / n) * eye[STUDENT] + (1 - beta) * end[VELOCITY]
    kept = (1 - case.rate / n) ** case.batch
    end[AVERAGE] = kept * eye[AVERAGE] + (1 - kept) * eye[STUDENT]
    end[TUTOR] += eye[TUTOR_SUM]
    end[[SUM, TUTOR_SUM]] = 0
    fading = np.where(eye[TRUTH] + eye[TRUTH, :, None] == 1, 1 - case.drift / n, 1)

    # An example maps G to G + (A G + G Aᵀ + noise)/N + (N + 2) A G Aᵀ/N². Here G is flattened.
    step = np.eye(49) + (np.kron(A, eye) + np.kron(eye, A)) / n + (n + 2) / n**2 * np.kron(A, A)
    fading, noise, end = fading.ravel(), noise.ravel() / n, np.kron(end, end)

    examples = np.rint(np.multiply(times, n)).astype(int)
    grams = [(starting_rows() @ starting_rows().T).ravel()]
    for example in range(examples[-1]):
        G = step @ grams[-1] + noise
        grams.append(fading * (end @ G if (example + 1) % case.batch == 0 else G))
    G, rows = np.reshape([grams[k] for k in examples], (-1, 7, 7)), [TUTOR, STUDENT, AVERAGE]
    return (G[:, rows, rows] - 2 * G[:, rows, TRUTH] + 1) / 2


def limit(case, times):
    """For N → ∞, by Richardson's extrapolation in 1/N."""
    a, b, c = (errors(case.times_larger(factor), times) for factor in (25, 50, 100))
    return (a - 6 * b + 8 * c) / 3


def beside(case, dataset, expected):
    """Pairs of a result's curves and their expected values."""
    if case.has_tutor:
        yield dataset.eps_g.sel(learner="tutor"), expected[:, 0]
        dataset = dataset.sel(learner="student")
    yield dataset.eps_g, expected[:, 1]
    if case.rate:
        yield dataset.eps_average, expected[:, 2]


TIMES = [0, 0.35, 1, 2.1, 4]
CASES = {
    "moving teacher": Case(has_tutor=True),
    "drift": Case(drift=0.4, decay=0.1),
    "batches": Case(batch=6, decay=0.3),
    "momentum": Case(beta=0.9, decay=0.2),
    "average": Case(rate=1.5),
    "all but batches": Case(has_tutor=True, drift=0.3, beta=0.8, rate=1.0, decay=0.1),
    "all": Case(has_tutor=True, drift=0.3, batch=4, beta=0.5, rate=1.0, decay=0.1),
}
