"""All the data that a training run reads."""

from dataclasses import dataclass
from functools import cached_property

from etude.data.digests import digest
from etude.jobs.inputs import Inputs
from etude.types import Demonstrations, Problem


@dataclass(frozen=True)
class TrainingData:
    inputs: Inputs
    bank: list[Problem]
    held_out: list[Problem]
    demonstrations: Demonstrations
    checks: list[Problem]
    warnings: list[str]
    """Sentences for the terminal and the report."""

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A digest of each setting's rows, before any is left out."""
        keys = ["data.train", "data.eval", "warm_start.data"]
        keys += ["warm_start.check_data"] if self.inputs.config.warm_start.check_data else []
        return {key: digest(self.inputs.as_read(key)) for key in keys}


def read_training_data(inputs: Inputs) -> TrainingData:
    inputs.settle_reward()
    bank, held_out = inputs.required("data.train"), inputs.problems("data.eval")
    weighted = list(inputs.config.data.train_weights)
    separated = inputs.held_out.separate(bank, "data.train", weighted)
    bank = [bank[index] for index in separated.kept]
    demonstrations, checks = inputs.warm_start_data(bank)
    return TrainingData(inputs, bank, held_out, demonstrations, checks, separated.sentences + inputs.demonstrated[1])
