"""What can be combined, and seeded combinations that use every option about equally often.

To add a feature, give it a line here, pass it to both sides in `experiment.py`, and teach
`plain_simulator.py` what the manual says of it.
"""

import random
from collections import Counter
from types import SimpleNamespace

MEMBERS = {"ensemble": 2, "shuffled": 2, "large ensemble": 43}


def always(c):
    return True


def is_roomy(c):
    """Whether there may be more than one row. A large ensemble has its own kernel only for one."""
    return c.task != "large ensemble"


def has_teacher(c):
    return c.task != "clusters"


def has_formulas(c):
    return has_teacher(c) and c.inputs not in ("binary", "data")


def may_be_wide(c):
    return is_roomy(c) and c.activation != "tanh"  # whose error is a quadrature for each pair


def moving_rows(c):
    copies = 1 + bool(c.beta) + bool(c.average_rate) + (c.batch_size > 1)
    return copies * (c.learners * c.units + c.other_width) + c.units * (c.task == "drifting")


def runs_on_overlaps(c):
    """With many rows it would need a large N, which makes the plain simulator slow."""
    has_form = c.inputs == "gaussian" or (c.inputs == "two levels" and c.task != "drifting")
    return has_form and moving_rows(c) <= 9


def size(c):
    """N, which is nearly the least that the engine takes."""
    if c.engine == "weights":
        return 5 + c.spare_size
    teachers = 3 if c.task == "clusters" else c.units * (1 + MEMBERS.get(c.task, 0) + c.watches)
    least = teachers + 2 * moving_rows(c) + c.units + c.spare_size
    return least * 2 if c.inputs == "two levels" else least


# A feature, some of its options, and what they need of the features above. An option that is
# listed twice is drawn twice as often.
OPTIONS = [
    ("task", ["teacher", "teacher", "drifting", "ensemble", "shuffled", "clusters"] * 2, always),
    ("task", ["large ensemble"], always),
    ("activation", ["sign", "sign", "sign", "linear", "linear", "erf", "relu"] * 2, always),
    ("activation", ["tanh"], always),
    ("readout", [None], lambda c: c.activation in ("sign", "linear")),
    ("readout", ["fixed", "trained"], lambda c: c.activation != "sign"),
    ("rule", ["hebbian", "perceptron", "adatron"], lambda c: c.activation == "sign"),
    ("rule", ["margin", "mistake", "cautious"], lambda c: c.activation == "sign"),
    ("rule", ["gradient"] * 4, lambda c: c.activation != "sign"),
    ("rule", ["snp", "dnp"], lambda c: c.activation != "sign" and c.readout != "trained"),
    ("units", [1], always),
    ("units", [2], may_be_wide),
    ("other_width", [False], always),
    ("other_width", [True], lambda c: c.readout and may_be_wide(c)),
    ("inputs", ["gaussian"] * 8, always),
    ("inputs", ["two levels", "two levels"], lambda c: has_teacher(c) and is_roomy(c)),
    ("inputs", ["singular matrix", "binary", "data"], lambda c: has_teacher(c) and is_roomy(c)),
    ("learners", [1, 1, 1], always),
    ("learners", [2, 3], may_be_wide),
    ("tutors", [None], always),
    ("tutors", ["one", "mutual"], lambda c: c.learners > 1),
    ("tutors", ["in turn"], lambda c: c.learners > 2),
    ("votes", [False], always),
    ("votes", [True], lambda c: c.learners > 1 and has_formulas(c)),
    ("watches", [False, False], always),
    ("watches", [True], lambda c: has_formulas(c) and is_roomy(c)),
    ("teacher_noise", [0.0, 0.3], has_teacher),
    ("flip_prob", [0.0], has_teacher),
    ("flip_prob", [0.15], lambda c: c.activation == "sign" and has_teacher(c)),
    ("student_noise", [0.0, 0.3], always),
    ("spherical", [False, False, True], always),
    ("starts", ["shared", "shared", "random", "given"], always),
    ("batch_size", [1, 1, 1], always),
    ("batch_size", [2, 5], is_roomy),
    ("decay", [0.0, 0.0], always),
    ("decay", [0.9], lambda c: c.rule != "cautious"),
    ("schedule", [None, None, None], always),
    ("schedule", ["falling", "step"], lambda c: c.rule != "cautious"),
    ("beta", [0.0, 0.0], always),
    ("beta", [0.8], is_roomy),
    ("average_rate", [0.0, 0.0], always),
    ("average_rate", [2.5], is_roomy),
    ("later_fit", [None, "same", "teacher", "rule"], always),
    ("later_fit", ["no tutors"], lambda c: c.tutors),
    ("engine", ["overlap", "overlap"], runs_on_overlaps),
    ("engine", ["weights"], is_roomy),
    ("backend", ["compiled", "compiled"], always),
    ("backend", ["torch"], is_roomy),
    ("spare_size", [1], always),
    ("spare_size", [9, 9], lambda c: c.engine == "overlap"),  # room for blocks of examples
    ("spare_size", [4], lambda c: c.engine == "weights"),
]


def replicas(c):
    """As many as take about the same time."""
    work = (c.size**2 + 100) * c.learners * c.units
    return 1000 if c.activation == "tanh" else min(max(1_600_000 // work, 1500), 10_000)


def combinations(count):
    """Each takes, for one feature after another, the possible option that has been used least."""
    chance, uses = random.Random(0), Counter()
    for _ in range(count):
        c = SimpleNamespace()
        for feature in dict.fromkeys(name for name, _, _ in OPTIONS):
            possible = Counter(
                option
                for name, options, is_possible in OPTIONS
                if name == feature and is_possible(c)
                for option in options
            )
            # With a little noise, or features with equally many options would move in step.
            due = {x: (uses[feature, x] + 2 * chance.random()) / n for x, n in possible.items()}
            setattr(c, feature, option := min(due, key=due.get, default=None))
            uses[feature, option] += 1
        c.size = size(c)
        c.replicas = replicas(c)
        yield c
