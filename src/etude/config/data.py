"""The settings of the data."""

from typing import Any, Literal, Self

from pydantic import model_validator

from etude.config.data_sources import Source, Sources, check_sources
from etude.config.section import AUTO, Positive, Section, Texts


class Data(Section):
    train: Sources = None
    """A file, a hub data set or a built-in task, or several."""
    eval: Sources = None
    """Held-out problems, in the same forms."""
    prompt: str | None = None
    """The prompt's column, if it is not found by name."""
    answer: str | None = None
    """The answer's column, if it is not found by name."""
    system: str | None = None
    """A system prompt, for rows that have none."""
    chat: bool = True
    """Put plain prompts through the chat template."""
    chat_args: dict[str, Any] = {}
    """The template's arguments, such as `enable_thinking`."""
    max_prompt_tokens: Positive | None = None
    """Skip rows with longer prompts."""
    decimal: Literal["auto", ".", ","] = "auto"
    """A table's decimal mark, where its cells do not show it."""
    placeholders: Texts = [AUTO]
    """Skip rows with these answers. `auto` is those that the reward cannot score."""
    context: Texts = [AUTO]
    """Columns to show with the prompt. `auto` finds them by name."""
    images: Texts = [AUTO]
    """Columns whose images the model is shown, in order. `auto` finds them by name."""
    fetch_images: bool = False
    """Download the images that are given as http or https URLs."""
    processor_args: dict[str, Any] = {}
    """The image processor's settings, such as `do_image_splitting` or `max_pixels`."""
    ignore: Texts = []
    """Columns that are no part of the problem. Rewards still get them."""

    @property
    def train_sources(self) -> list[Source]:
        return self.train if isinstance(self.train, list) else []

    @property
    def train_weights(self) -> dict[str, float]:
        """Each training source's weight by its name, if the sources have weights."""
        return {source.name: source.weight for source in self.train_sources if source.weight}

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
