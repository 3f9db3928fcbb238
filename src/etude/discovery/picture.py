"""An episode as a PNG and as a GIF: frames, if the task can draw a state, and otherwise its fields against time."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from etude.discovery.arena import Arena
from etude.discovery.simulators.worlds import Array, Fields
from etude.errors import brief
from etude.sandbox.inside.state_view import StateView
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.files import replacing

PANELS, COLUMNS = 12, 4
CAPTION, GAP = 16, 6
PLOT = 240, 120
FRAMES, FRAME_MILLISECONDS, LAST_FRAME_MILLISECONDS = 100, 100, 1500


def _image(pixels: Array) -> Image.Image:
    from_fractions = pixels.dtype.kind in "fb" and pixels.max() <= 1
    image = Image.fromarray((pixels * 255.0 if from_fractions else pixels).clip(0, 255).astype(np.uint8))
    zoom = max(1, PLOT[0] // image.width)
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _steps(states: list[Fields], count: int) -> list[int]:
    return list(dict.fromkeys(np.linspace(0, len(states) - 1, count).round().astype(int).tolist()))


def _frames(arena: Arena, states: list[Fields], count: int) -> dict[str, Image.Image]:
    if arena.task.draw is None:
        return {}
    try:
        drawn = {step: arena.task.draw(StateView.nested(states[step])) for step in _steps(states, count)}
        return {f"step {step}": _image(np.asarray(pixels)) for step, pixels in drawn.items()}
    except Exception as error:  # A picture is not worth the run.
        note(f"The task's `draw` failed with {brief(error)}{plugins.where(error)}, so its fields are plotted instead.")
        return {}


def _plots(arena: Arena, states: list[Fields], until: int) -> dict[str, Image.Image]:
    plots: dict[str, Image.Image] = {}
    for name in [name for name in arena.layout if name not in arena.clocks] or arena.layout:
        for entry, values in enumerate(np.array([np.ravel(state[name]) for state in states], float).T):
            if len(plots) < PANELS and (np.ptp(values) or not (plots or entry)):
                image = Image.new("RGB", PLOT, "whitesmoke")
                heights = (PLOT[1] - 3) - (values - values.min()) / (np.ptp(values) or 1) * (PLOT[1] - 6)
                line = zip(np.linspace(0, PLOT[0], len(values)).tolist(), np.nan_to_num(heights).tolist(), strict=True)
                ImageDraw.Draw(image).line(list(line)[: max(2, until + 1)], "navy", 2)
                plots[f"{name}[{entry}]: {values.min():.3g} to {values.max():.3g}"] = image
    return plots


def _sheet(panels: dict[str, Image.Image]) -> Image.Image:
    width, height = np.max([panel.size for panel in panels.values()], 0) + np.array([GAP, CAPTION + GAP])
    sheet = Image.new("RGB", (width * min(COLUMNS, len(panels)), height * -(-len(panels) // COLUMNS)), "white")
    for index, (caption, panel) in enumerate(panels.items()):
        left, top = int(index % COLUMNS * width), int(index // COLUMNS * height)
        ImageDraw.Draw(sheet).text((left + 2, top + 2), caption, "black")
        sheet.paste(panel, (left, top + CAPTION))
    return sheet


def save_picture(path: Path, arena: Arena, states: list[Fields]) -> bool:
    """Returns whether the task could draw its states."""
    frames = _frames(arena, states, PANELS)
    with replacing(path) as partial:
        _sheet(frames or _plots(arena, states, len(states))).save(partial, "PNG")
    return bool(frames)


def save_animation(path: Path, arena: Arena, states: list[Fields], draws: bool) -> None:
    frames = [_sheet(dict([frame])) for frame in _frames(arena, states, FRAMES).items()] if draws else []
    frames = frames or [_sheet(_plots(arena, states, step)) for step in _steps(states, FRAMES // 2)]
    durations = [*[FRAME_MILLISECONDS] * (len(frames) - 1), LAST_FRAME_MILLISECONDS]
    with replacing(path) as partial:
        frames[0].save(partial, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
