"""The theory under a covariance, which follows the overlaps mode by mode."""
