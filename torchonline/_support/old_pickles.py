"""Where the pickles of version 0.1 look for two classes that have moved."""

import sys


def keep_old_pickles() -> None:
    sys.modules["torchonline.result"] = sys.modules["torchonline.results.result"]
    rules = sys.modules["torchonline.rules"]
    rules.sign_rules.OptimalRule = rules.OptimalRule
