"""The mean of a trainer's runs, where their inputs or their starts make it differ from the ODE."""
