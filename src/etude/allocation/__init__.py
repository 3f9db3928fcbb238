"""Which attempts to finish."""
