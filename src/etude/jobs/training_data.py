"""All the data that a training run reads."""

from dataclasses import dataclass

from etude.data.digests import digest
from etude.data.overlap import overlap
from etude.jobs.inputs import Inputs
from etude.types import Demonstrations, Problem


@dataclass(frozen=True)
class TrainingData:
    bank: list[Problem]
    held_out: list[Problem]
    demonstrations: Demonstrations
    checks: list[Problem]
    warnings: list[str]
    """Sentences for the terminal and the report."""
    left_out: int = 0
    """How many rows of the training data are not in the bank, though a run without fingerprints had them."""

    def fingerprints(self) -> dict[str, str]:
        """By setting. Each changes if any value in its rows does."""
        return {
            "data.train": digest(self.bank),
            "data.eval": digest(self.held_out),
            "warm_start.data": digest([problem for problem, _ in self.demonstrations]),
        }

    def has_digest(self, key: str, stored: str) -> bool:
        """Whether a run that was stored without fingerprints read this same data."""
        return self.fingerprints()[key] == stored


def read_training_data(inputs: Inputs) -> TrainingData:
    bank, held_out = inputs.required("data.train"), inputs.problems("data.eval", "eval")
    demonstrations, checks = inputs.warm_start_data(bank)
    trained = {"data.train": bank, "warm_start.data": [problem for problem, _ in demonstrations]}
    # An environment's rows need not differ in their prompts.
    warnings = [] if inputs.config.has_environment else overlap(held_out, trained)
    warnings += inputs.unshown(bank) or inputs.unshown(held_out)
    return TrainingData(bank, held_out, demonstrations, checks, warnings)
