"""The parts of the race against TRL, which time_to_target.py runs."""
