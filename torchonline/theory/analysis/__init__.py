"""Questions that the ODE answers: how noisy a run is, where it ends, and which schedule is best."""
