"""What can be combined, and seeded combinations that use every option about equally often.

To add a feature, give it a line here, pass it to both sides in `experiment.py`, and teach
`plain_simulator.py` what the manual says of it.
"""

import random
from collections import Counter, defaultdict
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
    """With the features that have been drawn so far."""
    copies = 1 + sum(bool(getattr(c, x, 0)) for x in ("beta", "average_rate"))
    copies += getattr(c, "batch_size", 1) > 1
    inputs = sum(max(0, episode_length(c, index) - 1) for index in range(c.learners))
    units = c.learners * c.units + c.other_width
    return copies * units + inputs + c.units * (c.task == "drifting")


def episode_length(c, index):
    """The learners of a group have shorter and shorter episodes. 0 stands for none."""
    return max(0, getattr(c, "episode", 0) - 2 * index)


def is_plain_rule(c):
    """Whether the rule is a Rule, which can be wrapped and have slow variables or episodes."""
    return c.rule != "cautious"


def on_weights(c):
    return c.path[0] == "weights"


def takes_levels(c):
    return has_teacher(c) and is_roomy(c) and (on_weights(c) or c.task != "drifting")


def may_grow(c):
    """On overlaps many rows need a large N, which makes the plain simulator slow."""
    return is_roomy(c) and (on_weights(c) or moving_rows(c) <= 5)


def size(c):
    """N, which is nearly the least that the engine takes."""
    if on_weights(c):
        return 5 + c.spare_size
    teachers = 3 if c.task == "clusters" else c.units * (1 + MEMBERS.get(c.task, 0) + c.watches)
    least = teachers + 2 * moving_rows(c) + c.units + c.spare_size
    return least * 2 if c.inputs == "two levels" else least


# A feature, some of its options, and what they need of the features above. An option that is
# listed twice is drawn twice as often.
OPTIONS = [
    ("task", ["teacher", "teacher", "drifting", "ensemble", "shuffled", "clusters"] * 2, always),
    ("task", ["large ensemble"], always),
    ("path", [("overlap", "compiled")] * 3, always),
    (
        "path",
        [("weights", "compiled")] * 2 + [("overlap", "torch"), ("weights", "torch")],
        is_roomy,
    ),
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
    ("inputs", ["two levels", "two levels"], takes_levels),
    ("inputs", ["singular matrix", "binary", "data"], lambda c: has_teacher(c) and on_weights(c)),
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
    ("is_adaptive", [False, False], always),
    ("is_adaptive", [True], is_plain_rule),
    ("reads_overlaps", [False, False, True], always),
    ("mixes", [False, True], always),
    ("drops_out", [False, False, True], always),
    ("episode", [0, 0, 0, 0], always),
    ("episode", [1], is_plain_rule),
    ("episode", [3, 4], lambda c: is_plain_rule(c) and may_grow(c)),
    ("batch_size", [1, 1], always),
    ("batch_size", [2, 5], lambda c: may_grow(c) and not c.episode),
    ("decay", [0.0, 0.0], always),
    ("decay", [0.9], is_plain_rule),
    ("schedule", [None, None, None], always),
    ("schedule", ["falling", "step"], is_plain_rule),
    ("beta", [0.0, 0.0], always),
    ("beta", [0.8], may_grow),
    ("average_rate", [0.0, 0.0], always),
    ("average_rate", [2.5], may_grow),
    ("later_fit", [None, "same", "teacher", "rule"], always),
    ("later_fit", ["no tutors"], lambda c: c.tutors),
    ("spare_size", [1], always),
    ("spare_size", [9, 9], lambda c: not on_weights(c)),  # room for blocks of examples
    ("spare_size", [4], on_weights),
]


def has_errors(c):
    """Whether the absolute error is recorded too: where that takes no long integral."""
    return c.inputs == "data" or (c.task == "clusters" and c.units + c.other_width == 1)


def replicas(c):
    """As many as take about the same time."""
    work = (c.size**2 + 100) * c.learners * c.units
    by_integration = {"tanh": 1000, "head": 400}  # for which `eps_g` takes most of the time
    return by_integration.get(c.activation, min(max(1_600_000 // work, 1500), 10_000))


# Chance seldom makes these, in which several mixing units need rotations of each triangular P.
_MIXING = {"task": "teacher", "activation": "erf", "units": 2, "mixes": True, "spare_size": 1}
_MIXING |= {"reads_overlaps": True, "watches": False, "beta": 0.0, "batch_size": 1}
_MIXING |= {"later_fit": "same"}  # which needs no second kernel
_LEVELS = _MIXING | {"inputs": "two levels", "other_width": True, "learners": 1}
# Training sets, whose labels must keep their noise and their member.
_SETS = {"teacher_noise": 0.3, "later_fit": "same"}
# Heads of two layers. Each error is an integral for every replica, so few are asked for.
_HEAD = {"activation": "head", "units": 2, "watches": False, "votes": False, "average_rate": 0.0}
_TRAINED_HEAD = _HEAD | {"readout": "trained", "rule": "log cosh", "learners": 2, "tutors": "one"}
_FIXED_HEAD = _HEAD | {"readout": "fixed", "rule": "dnp", "learners": 1, "task": "ensemble"}
# Nine rows that take no share of one another, whose updates the compiled overlap engine delays.
_WIDE = {"task": "teacher", "activation": "linear", "readout": None, "rule": "gradient", "units": 3}
_WIDE |= {"learners": 3, "inputs": "gaussian", "watches": False, "reads_overlaps": False}
_WIDE |= {"mixes": False, "episode": 0, "batch_size": 1, "beta": 0.0, "average_rate": 0.0}
_WIDE |= {"is_adaptive": True, "decay": 0.9, "spare_size": 9, "later_fit": "same"}
CHOSEN = [
    _LEVELS | {"path": ("overlap", "compiled"), "episode": 0, "average_rate": 2.5},
    _LEVELS | {"path": ("overlap", "torch"), "episode": 3, "average_rate": 0.0},
    _MIXING | {"path": ("overlap", "compiled"), "inputs": "gaussian", "learners": 2, "episode": 4},
    _SETS | {"path": ("weights", "compiled"), "task": "shuffled", "inputs": "shuffled set"},
    _SETS | {"path": ("weights", "torch"), "task": "ensemble", "inputs": "random set"},
    _TRAINED_HEAD | {"path": ("overlap", "compiled"), "task": "drifting", "later_fit": None},
    _FIXED_HEAD | {"path": ("weights", "compiled"), "later_fit": "teacher"},
    _WIDE | {"path": ("overlap", "compiled")},
]


def combinations(count):
    """`count` combinations, and then those of `CHOSEN`, with their other features drawn too.

    Each takes, for one feature after another, the possible option that has been used least.
    """
    chance, uses = random.Random(0), defaultdict(Counter)
    for chosen in [{}] * count + CHOSEN:
        c = SimpleNamespace()
        for feature in dict.fromkeys(name for name, _, _ in OPTIONS):
            possible = Counter(
                option
                for name, options, is_possible in OPTIONS
                if name == feature and is_possible(c)
                for option in options
            )
            # With a little noise, or features with equally many options would move in step.
            used = uses[feature, c.task if feature == "path" else None]  # each task on each path
            due = {x: (used[x] + chance.random()) / n for x, n in possible.items()}
            setattr(c, feature, option := chosen.get(feature, min(due, key=due.get, default=None)))
            used[option] += 1
        c.size = size(c)
        c.replicas, c.has_errors = replicas(c), has_errors(c)
        yield c
