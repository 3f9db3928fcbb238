"""Pictures of one colour, and episodes in which a scripted model that sees says the colours that it was shown."""

import base64
import io
from contextlib import closing
from functools import cache
from tempfile import TemporaryDirectory

import PIL.Image
import vision_models

from etude.config import load_config
from etude.images.tokens import images_of
from etude.jobs.inputs import read_inputs
from etude.models.source import ModelSource
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Grading, Runner
from etude.types import Sampling

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}


def square(colour):
    return PIL.Image.new("RGB", (16, 16), COLOURS[colour])


def colour_of(picture):
    return next(name for name, rgb in COLOURS.items() if picture.getpixel((0, 0)) == rgb)


def as_base64(colour):
    square(colour).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def as_url(colour):
    return f"data:image/png;base64,{as_base64(colour)}"


def from_url(url):
    return PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def colours_in(tokens):
    return [colour_of(image.open()) for image in images_of(tokens)]


@cache
def _checkpoint(family):
    folder = TemporaryDirectory()
    return folder, vision_models.save(family, folder.name)


def checkpoint(family="SmolVLM"):
    return _checkpoint(family)[1]


def prompter_of(family="SmolVLM", **settings):
    config = load_config({"model": checkpoint(family)} | settings)
    return ModelSource(config.model, None, config).prompter


class Looking:
    """An engine whose reply is `say(colours)`, for the colours of the pictures in its prompt."""

    def __init__(self, prompter, say):
        self._prompter, self._say = prompter, say

    def generate(self, rollouts, sampling, pause_at=None):
        for rollout in (rollout for rollout in rollouts if not rollout.finish):
            text = self._say(colours_in(rollout.prompt))
            rollout.tokens = [*self._prompter.encode_text(text), self._prompter.tokenizer.eos_token_id]
            rollout.logprobs, rollout.finish = [-1.0] * len(rollout.tokens), "stop"


def play(settings, say=" ".join, prompter=None, size=2, branching=None):
    """A group for each of the first two problems of a job with these settings."""
    inputs, prompter = read_inputs(settings), prompter or prompter_of()
    with closing(inputs.world) as world:
        problems = inputs.problems("data.train")[:2]
        world.check(problems)
        world.offer_tools(world.toolbox(inputs.source("tools.use")), prompter)
        world.openings(problems)
        spec, player = world.spec(), Player("actor", prompter, Looking(prompter, say), tools=world.tools)
        rules = Rules(spec, dict.fromkeys(spec.roles, player), branching, 10_000 if world.tools else None)
        grading = world.grader and Grading(world.grader.grade, not world.pays)
        return finish(Runner(rules, Sampling(9), (0,), grading).run(problems, size)).groups


def replies(groups):
    """The last reply of each group, whose episodes must agree."""
    return [text for group in groups for text in {rollout.text for rollout in group.rollouts}]
