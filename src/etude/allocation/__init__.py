"""Which attempts to finish. `pair_advantages` is public."""

from etude.allocation.estimator import pair_advantages

__all__ = ["pair_advantages"]
