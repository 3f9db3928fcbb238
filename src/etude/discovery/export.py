"""interface.py: the winning program, and what it takes to use it without Etude."""

from importlib.resources import files

from jinja2 import Template

from etude.discovery.arena import Arena
from etude.discovery.interface import Pay
from etude.discovery.policy import MAX_STANDARD_SCORE
from etude.discovery.programs import HELPERS_HEADING
from etude.discovery.tasks import GymTask
from etude.sandbox.process import script


def interface_file(source: str, arena: Arena, pay: Pay) -> str:
    actions = arena.actions
    template = Template((files("etude.discovery") / "interface.py.jinja").read_text(encoding="utf-8"), trim_blocks=True)
    text: str = template.render(
        program=source.strip("\n"),
        state_view=script("state_view.py").strip(),
        fields=repr(list(arena.layout)),
        observable=repr(list(arena.observable)),
        gymnasium=isinstance(arena.task, GymTask),
        heading=HELPERS_HEADING,
        max_steps=arena.max_steps,
        has_reward=pay is not Pay.SUCCESS,
        takes_own=pay is Pay.PROGRAM_WITH_OWN,
        bounds=None if actions.low is None or actions.high is None else (actions.low.tolist(), actions.high.tolist()),
        start=actions.start,
        counts=actions.counts,
        limit=MAX_STANDARD_SCORE,
    )
    return text
