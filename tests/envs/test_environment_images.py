"""Images from environments and tools. Each test has two problems that differ only in their picture."""

import gc
import json
import weakref
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, count
from pathlib import Path
from threading import Thread

import numpy as np
import PIL.Image
import pytest
from chat_models import TAGS, byte_tokenizer
from pictures import as_url, checkpoint, colour_of, colours_in, play, prompter_of, replies, square
from serving import served

import etude
from etude import Step
from etude.envs.images import shortened
from etude.images import ImageLoader, images_in
from etude.images.loading import DataImageLoader
from etude.images.tokens import IMAGE_KEYS
from etude.jobs.inspection import inspect_rows
from etude.models.prompts import Prompter
from etude.teams import Environment, Outcome

BOTH = ["red", "blue"]
NAMED = [{"prompt": "Colour?", "colour": colour} for colour in BOTH]
QUESTION = {"type": "text", "text": "Colour?"}
FORMS = {
    "PIL": square,
    "array": lambda colour: np.asarray(square(colour)),
    "list": lambda colour: ["Look: ", square(colour), "Colour?"],
    "TRL": lambda colour: [{"role": "user", "content": [{"type": "image", "image": square(colour)}, QUESTION]}],
    "OpenAI": lambda colour: [
        {"role": "user", "content": [QUESTION, {"type": "image_url", "image_url": {"url": as_url(colour)}}]}
    ],
}


def pictured():
    return [{"prompt": "Colour?", "answer": colour, "image": square(colour)} for colour in BOTH]


def showing(first, then=None, field="observation"):
    """An environment that shows `first(colour)`, and after one reply `then(colour)`."""

    class Showing(etude.Env):
        def reset(self, problem):
            self.colour, self.is_last = problem.row["colour"], then is None
            return first(self.colour)

        def step(self, reply):
            is_last, self.is_last = self.is_last, True
            return Step(1, done=True) if is_last else Step(**{field: then(self.colour)})

    return {"environment.use": Showing, "data.train": NAMED}


def calling(name, **arguments):
    call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    return lambda colours: " ".join(colours) or call


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_prompt_and_an_observation_may_be_in_any_form(form):
    assert replies(play(showing(form))) == BOTH
    assert replies(play(showing(lambda _: form("white"), form))) == ["white red", "white blue"]


@pytest.mark.parametrize("then", [square, lambda colour: lambda: [square(colour), "?"]])
def test_a_new_prompt_may_hold_an_image(then):
    assert replies(play(showing(lambda _: square("white"), then, "prompt"))) == BOTH


def test_episodes_may_draw_on_one_canvas_or_in_one_file():
    canvas = square("white")

    def draw(colour):
        canvas.paste(square(colour))
        return canvas

    def write(colour):
        square(colour).save("frame.png")
        return [{"type": "image", "path": "frame.png"}]

    assert replies(play(showing(draw, write))) == ["red red", "blue blue"]


def test_a_prompt_that_is_built_from_the_problems_text_keeps_its_picture():
    class Rewording(etude.Env):
        def reset(self, problem):
            return f"Be brief. {problem.text}"

        def step(self, reply):
            return Step(done=True)

    assert replies(play({"environment.use": Rewording, "data.train": pictured()})) == BOTH
    team = play({"team.use": "math", "team.method": "single", "data.train": pictured()})
    assert replies(team) == ["reasoner: red", "reasoner: blue"]


def test_in_gymnasiums_style_a_rows_picture_is_an_option_and_sets_one_seed():
    seeds = []

    class Gym:
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            self.picture, self.is_last = options["image"], False
            return self.picture, {}

        def step(self, reply):
            is_last, self.is_last = self.is_last, True
            return np.asarray(self.picture)[:, :, ::-1], 0.0, is_last, False, {}

    assert replies(play({"environment.use": Gym, "data.train": pictured()})) == ["red blue", "blue red"]
    assert len(set(seeds)) == 2


def test_a_team_that_passes_its_state_may_draw_each_prompt():
    drawn = []

    class Painters(Environment):
        roles = ("first", "second")

        def start(self, problem):
            return problem.row["colour"]

        def prompt(self, state, role):
            drawn.append(role)
            return [square(state), role]

        def step(self, state, role, reply):
            return Outcome(state, done=role == "second")

    groups = play({"team.use": Painters, "data.train": NAMED}, branching="greedy")
    assert replies(groups) == ["red", "red", "blue", "blue"]
    assert [len(images_in(group.labels["prompt"])) for group in groups] == [1] * 4
    drawn.clear()
    list(inspect_rows({"team.use": Painters, "data.train": NAMED * 50}))
    assert len(drawn) < 100


def test_a_trl_environment_gives_blocks_from_reset_and_from_its_methods():
    given = []

    class Camera:
        def reset(self, colour, **_):
            self.colour = colour
            return [{"type": "image", "image": square("white")}, QUESTION]

        def look(self) -> list:
            """Take a picture."""
            return [{"type": "text", "text": "Here."}, {"type": "image", "image": square(self.colour)}]

    def reward(prompts, completions, completion_ids, **_):
        given.extend(zip(prompts, completions, completion_ids, strict=True))
        return [0] * len(prompts)

    look = calling("look")
    groups = play(
        {"environment.use": Camera, "data.train": NAMED, "reward.use": reward},
        lambda colours: look(colours[1:]),
        size=1,
    )
    assert replies(groups) == BOTH
    for colour, ([asked], [_, result, _], ids) in zip(BOTH, given, strict=True):
        assert [part["type"] for part in asked["content"]] == ["text", "image", "text"]
        assert [colour_of(message["content"][1]["image"]) for message in (asked, result)] == ["white", colour]
        assert max(ids) < IMAGE_KEYS


def test_a_trl_environment_whose_rows_have_only_a_picture_shows_it():
    class Idle:
        def reset(self, image, **_):
            return f"It is {image.width} wide."

        def wait(self) -> str:
            """Do nothing."""

        def get_reward(self):
            return 0

    assert (
        replies(play({"environment.use": Idle, "data.train": [{"image": square(colour)} for colour in BOTH]})) == BOTH
    )


def with_tool(result):
    colours = iter(BOTH)

    def look() -> PIL.Image.Image:
        """Take a picture."""
        return result(next(colours))

    return {"tools.use": [look], "data.train": NAMED, "reward.use": "none"}


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen2.5-VL", "Qwen3-VL", "Gemma 3", "LLaVA"])
def test_a_tool_may_return_an_image_under_each_familys_template(family):
    assert replies(play(with_tool(square), calling("look"), prompter_of(family), size=1)) == BOTH


def test_a_tools_image_that_cannot_be_read_is_an_error_for_the_model_and_is_told(capsys):
    tool = with_tool(lambda _: [{"type": "image", "data.train": "AAAA"}])
    [group, _] = play(tool | {"tools.rounds": 1}, calling("look"), size=1)
    assert group.rollouts[0].messages[1]["content"].startswith("{'error': \"The tool 'look': the image")
    assert "logged/tool_failures" in capsys.readouterr().err


def test_a_model_that_cannot_see_is_refused_pixels_and_reads_a_link_as_data():
    def blind():
        return Prompter(byte_tokenizer(TAGS), name="tiny")

    with pytest.raises(etude.EtudeError, match="'tiny' cannot see"):
        play(with_tool(square), calling("look"), blind(), size=1)
    with pytest.raises(etude.EtudeError, match="'tiny' cannot see"):
        play(showing(str, square), prompter=blind())
    found = [{"type": "image", "url": "a.png"}]
    [group, _] = play(with_tool(lambda _: found) | {"tools.rounds": 1}, calling("look"), blind(), size=1)
    assert group.rollouts[0].messages[1]["content"] == str(found)


def test_an_mcp_servers_images_are_shown_only_to_a_model_that_sees():
    server = pytest.importorskip("mcp_server")

    def results(prompter, *kinds):
        left = iter(kinds)
        settings = {"tools.mcp": f"{url}/mcp", "tools.rounds": 1, "data.train": NAMED, "reward.use": "none"}
        groups = play(settings, lambda seen: calling("get-result", kind=next(left, ""))(seen), prompter, size=1)
        return [(group.rollouts[0].messages[1]["content"], group.rollouts[0]) for group in groups]

    with served(server.make().streamable_http_app()) as url:
        [(_, red), (text, blue)] = results(prompter_of(), "red", "blue")
        unreadable = results(prompter_of(), "image", "image")
        unseen = results(Prompter(byte_tokenizer(TAGS)), "red", "red")
    assert [red.text, blue.text] == BOTH
    assert text == str(images_in(text)[0])
    assert [text for text, _ in unreadable + unseen] == ["[image: image/png]"] * 4


def test_a_url_is_fetched_only_if_that_is_turned_on():
    for colour in BOTH:
        square(colour).save(f"{colour}.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        remote = showing(
            lambda colour: [{"type": "image", "url": f"http://127.0.0.1:{server.server_port}/{colour}.png"}]
        )
        with pytest.raises(etude.EtudeError, match=r"Showing\.reset, on .*row 1.*data\.fetch_images=true"):
            play(remote)
        assert replies(play(remote | {"data.fetch_images": True})) == BOTH
        server.shutdown()


def test_an_image_that_cannot_be_read_fails_its_episode():
    frames = count()
    settings = showing(square, lambda colour: square(colour) if next(frames) else [{"type": "image", "image": b"junk"}])
    [first, second] = play(settings)
    assert (first.rewards, second.rewards) == ([1], [1, 1])
    assert "Showing.step, on" in first.rollouts[0].details["failure"]


def test_a_groups_episodes_must_begin_with_one_picture():
    numbers = count()
    assert replies(play(showing(lambda colour: [square(colour), f"session: {next(numbers)}"]))) == BOTH
    with pytest.raises(etude.EtudeError, match=r"gave different first prompts on .*: their images differ"):
        play(showing(lambda _: [square(BOTH[next(numbers) % 2]), "Colour?"]))


def test_an_image_lasts_as_long_as_its_rollouts_and_no_longer():
    def noise(seed):
        return lambda colour: PIL.Image.composite(square(colour), square("white"), mask(seed))

    def mask(seed):
        return PIL.Image.fromarray(np.indices((16, 16)).sum(0) % (seed + 2) == 0)

    groups = play(showing(noise(0), noise(1)))
    for rollout in (rollout for group in groups for rollout in group.rollouts):
        assert colours_in([*chain(rollout.prompt, *rollout.inserted.values())]) == rollout.text.split()
        rollout.prompt, rollout.inserted = [], {}
    gc.collect()
    held = [weakref.ref(image) for image in images_in(rollout.opening) + images_in(rollout.messages)]
    assert len(held) == 2
    del groups, rollout
    gc.collect()
    assert [image() for image in held] == [None, None]


def test_a_text_is_never_cut_inside_a_mark():
    text = ImageLoader().text(["ab", square("red"), "cd"], "here")
    assert {shortened(text, most) for most in range(2, len(text) - 2)} == {"ab"}
    assert shortened(text, len(text) - 2).images == text.images


def test_an_openenv_field_may_be_a_picture():
    core = pytest.importorskip("openenv.core.env_server")

    class Say(core.Action):
        message: str

    class Screen(core.Observation):
        screen: str

    class Mirror(core.Environment):
        SUPPORTS_CONCURRENT_SESSIONS, state = True, core.State()

        def reset(self, seed=None, image=None, **_):
            return Screen(screen=image.partition(",")[2])

        def step(self, action, **_):
            return Screen(screen="", done=True)

    with served(core.create_fastapi_app(Mirror, Say, Screen, 4)) as url:
        environment = {"environment.use": "openenv", "environment.args": {"url": url, "observation": "screen"}}
        assert replies(play(environment | {"data.train": pictured()})) == BOTH


def test_a_run_trains_on_an_environments_pictures():
    class Counting(etude.Env):
        def reset(self, problem):
            self.colour = problem.row["colour"]
            return [square("white"), "Colour?"]

        def step(self, reply):
            return Step(sum(map(ord, reply)) % 7, square(self.colour))

    settings = {"environment": {"use": Counting, "turns": 2}, "rollout": {"problems": 2, "group": 3, "max_tokens": 3}}
    run = etude.train(model=checkpoint(), data=NAMED, steps=1, out="run", **settings)
    assert run.metrics[-1]["grad_norm"] > 0


def test_a_rows_picture_that_an_environment_sends_back_is_still_read_from_its_file():
    square("red").resize((9, 5)).save("row.png")
    image = DataImageLoader(Path(), False).load("row.png", "row 1")
    assert ImageLoader().load(image.open(), "reset") is image
    Path("row.png").unlink()
    with pytest.raises(etude.EtudeError, match=r"row 1.* is missing"):
        image.open()
