"""Steps of `etude.train` on a workload, with TRL's problems and objective."""

from unittest.mock import patch

from measuring.timing import clocks, spans, unsaved
from workloads import GROUP, LEARNING_RATE, Workload, reward

import etude
from etude.algorithms.curricula.uniform import Uniform


def run(model, tokenizer, workload: Workload, rows, problems, steps, dtype, out, settings) -> dict:
    position, marks = iter(range(len(rows))), [clocks()]

    def mark(row: dict) -> bool:
        """It ends the run a step early, since a run's last step also checks the model that it will save."""
        marks.extend([clocks()] if row["step"] else [])
        return row["step"] == steps

    # TRL is told to take the rows in order, and never to stop early or save. Etude has no settings for these.
    with (
        patch.object(Uniform, "draw", lambda self, count: [self._bank[next(position)] for _ in range(count)]),
        patch("etude.models.loading.stop_ids", return_value=frozenset()),
        unsaved(),
    ):
        metrics = etude.train(
            model=model,
            tokenizer=tokenizer,
            data=rows,
            reward=reward,
            curriculum="uniform",
            objective="dapo",  # TRL's default.
            rollout={"problems": problems, "group": GROUP, "max_tokens": workload.new_tokens},
            optim={"lr": LEARNING_RATE, "lora_rank": workload.lora_rank, "dtype": dtype} | settings,
            callbacks=[mark],
            steps=steps + 1,
            out=out,
        ).metrics
    assert metrics[-1]["tokens"] == steps * problems * GROUP * workload.new_tokens
    assert all(row["informative"] == (0.5 if workload.half_flat else 1) for row in metrics)
    return spans(marks)
