"""Whatever writes the programs."""
