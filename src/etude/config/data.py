"""The settings of the data."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from etude.config.data_sources import Source, Sources, check_sources
from etude.config.section import AUTO, Positive, Section


class Data(Section):
    train: Sources = None
    eval: Sources = None
    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    chat: bool = True
    chat_args: dict[str, Any] = {}
    max_prompt_tokens: Positive | None = None
    decimal: Literal["auto", ".", ","] = "auto"
    placeholders: list[str] = [AUTO]
    context: list[str] = [AUTO]
    ignore: list[str] = []

    @field_validator("placeholders", "context", "ignore", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def train_sources(self) -> list[Source]:
        return self.train if isinstance(self.train, list) else []

    @property
    def eval_sources(self) -> list[Source]:
        return self.eval if isinstance(self.eval, list) else []

    @model_validator(mode="after")
    def _sources_fit(self) -> Self:
        check_sources(self.train_sources, "data.train")
        check_sources(self.eval_sources, "data.eval")
        rewards = {source.name: source.reward for source in self.train_sources}
        for source in self.eval_sources:
            if source.reward and rewards.get(source.name, source.reward) != source.reward:
                raise ValueError(f"'{source.name}' has one reward in data.train and another in data.eval. Rename one")
        return self
