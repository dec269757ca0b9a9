"""The parts of one fit, which `Trainer` puts together."""
