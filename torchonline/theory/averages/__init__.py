"""The averages over one example that the ODE needs: in closed form, or by calling the rule."""
