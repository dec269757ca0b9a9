"""The mean of a trainer's runs, where its inputs or its starts make that leave the ODE."""
