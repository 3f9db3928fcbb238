"""What the experiments share: their options, arms of training runs, clocks, intervals, and the stored results."""
