"""Earlier releases' module paths, which users' pickles and imports may hold."""

import sys

_MOVED = {
    "torchonline.result": "torchonline.results.result",
    "torchonline.rule_report": "torchonline.training.rule_report",
    "torchonline.theory.curve": "torchonline.theory.methods",
    "torchonline.theory.hara": "torchonline.theory.papers.hara",
    "torchonline.theory.utsumi": "torchonline.theory.papers.utsumi",
}


def keep_old_paths() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in _MOVED.items()})
    rules = sys.modules["torchonline.rules"]
    rules.sign_rules.OptimalRule = rules.OptimalRule
