"""Making rollouts: the runner plays episodes, the driver batches their requests, and the queue samples ahead."""
