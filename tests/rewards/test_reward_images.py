"""What rewards get of a problem's images. The problems differ only in their picture."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from pictures import colour_of, square
from PIL import ImageDraw

from etude.images import Image, ImageLoader, images_in
from etude.images.lazy import LazyImage
from etude.jobs.inputs import read_inputs
from etude.rewards import model
from etude.rewards.types import Attempt, Context
from etude.types import Problem

BOTH = ["red", "blue"]
ASKED = [{"role": "system", "content": "Look."}, {"role": "user", "content": "Colour?"}]


def rows(prompt=ASKED, held=square):
    return [{"prompt": prompt, "answer": colour, "image": held(colour)} for colour in BOTH]


def saved(colour):
    square(colour).save(f"{colour}.png")
    return f"{colour}.png"


def rewards(reward, data, size=3):
    """The rewards of a group of replies to each row, which all say 'red'."""
    inputs = read_inputs({"reward.use": reward, "data.train": data})
    inputs.grader.check(problems := inputs.problems("data.train"))
    return [
        grade.reward for grade in inputs.grader.grade([Attempt(p, "red", []) for p in problems for _ in range(size)])
    ]


@pytest.fixture
def decoded(monkeypatch):
    opened, usual = [], Image.open
    monkeypatch.setattr(Image, "open", lambda image: opened.append(image.digest) or usual(image))
    return opened


def in_trls_prompts(prompts, completions, **_):
    return [
        colour_of(p[1]["content"][0]["image"]) == c[0]["content"] for p, c in zip(prompts, completions, strict=True)
    ]


def in_trls_column(completions, **columns):
    return [colour_of(image) == "red" for image in columns["image"]]


def in_a_plain_prompt(completion, prompt):
    return colour_of(prompt[1]["content"][0]["image"]) == completion


def in_a_plain_column(completion, image):
    return colour_of(image) == completion


def plain_by_name(completion, images):
    return colour_of(*images) == completion


def trl_by_name(completions, images):
    return [colour_of(*each) == "red" for each in images]


def verl_by_name(data_source, solution_str, ground_truth, images):
    return colour_of(*images) == solution_str


def verl_batch_by_name(solution_strs, images):
    return trl_by_name(solution_strs, images)


@pytest.mark.parametrize(
    ("reward", "held"),
    [
        *((reward, square) for reward in (in_trls_prompts, in_trls_column, in_a_plain_prompt, in_a_plain_column)),
        *(
            (reward, saved)
            for reward in (in_trls_prompts, plain_by_name, trl_by_name, verl_by_name, verl_batch_by_name)
        ),
    ],
)
def test_a_function_gets_pil_images_that_are_decoded_once_for_their_group(reward, held, decoded):
    assert rewards(reward, rows(held=held)) == [1] * 3 + [0] * 3
    assert len(decoded) == len(set(decoded)) == 2


@pytest.mark.parametrize(
    "reward",
    [
        lambda prompts, completions, **columns: [p[1]["content"][1]["text"] == "Colour?" for p in prompts],
        lambda completion, **row: row["image"].size == (16, 16),
        lambda solution_str, **others: set(others) == {"data_source", "ground_truth", "extra_info"},
    ],
)
def test_no_image_is_decoded_for_a_function_that_reads_no_pixels(reward, decoded):
    assert rewards(reward, rows()) == [1] * 6
    assert not decoded


def test_a_function_that_draws_on_its_image_changes_no_other():
    def drawing(completion, image):
        colour = colour_of(image)
        ImageDraw.Draw(image).point((0, 0), "white")
        return colour == completion

    assert rewards(drawing, rows()) == [1] * 3 + [0] * 3


def test_a_lazy_image_works_wherever_a_pil_image_does(tmp_path):
    image = ImageLoader().load(square("blue"), "here")
    LazyImage(image).save(tmp_path / "saved.png")
    uses = (copy.deepcopy, copy.copy, lambda lazy: pickle.loads(pickle.dumps(lazy)), lambda lazy: lazy.resize((16, 16)))
    with PIL.Image.open(tmp_path / "saved.png") as file:
        for made in (file, LazyImage(image), LazyImage(image).convert("RGB"), *(use(LazyImage(image)) for use in uses)):
            assert np.array_equal(made, square("blue"))


def test_a_text_prompt_stays_text_and_rows_without_a_picture_have_parts_too():
    given = []

    def keep(prompts, completions, image):
        given.extend(zip(prompts, completions, image, strict=True))
        return [0] * len(prompts)

    rewards(keep, rows("Colour?"), 1)
    assert [(prompt, completion) for prompt, completion, _ in given] == [("Colour?", "red")] * 2
    rewards(keep, [*rows(), {"prompt": ASKED}], 1)
    assert given[-1][::2] == ([m | {"content": [{"type": "text", "text": m["content"]}]} for m in ASKED], None)


def test_an_attempt_takes_its_images_to_another_process():
    def attempt():
        shown = [{"role": "user", "content": ImageLoader().text(square("white").resize((5, 7)), "here")}]
        return Attempt(Problem("?", None, {}, "here"), "", [], shown)

    received = pickle.loads(pickle.dumps(attempt()))
    assert [image.open().size for image in images_in(received.earlier)] == [(5, 7)]


def test_math_reads_no_number_in_a_mark(monkeypatch):
    inputs, cases = read_inputs({"reward.use": "math", "data.train": rows("How many?")}), []
    monkeypatch.setattr("etude.rewards.verifiers.Math._verdict", lambda _, case: cases.append(case))
    inputs.grader.grade([Attempt(problem, "3", []) for problem in inputs.problems("data.train")])
    assert [question for *_, question in cases] == ["[image]How many?"] * 2


def test_a_reward_model_reads_a_word_for_each_image():
    reward, texts = object.__new__(model.RewardModel), []
    reward._tokenizer = SimpleNamespace(chat_template=None)
    reward._classifier = lambda given, _: (texts.extend(given) or [0.0] * len(given), 0)
    problems = read_inputs({"data.train": rows("Colour?")}).problems("data.train")
    reward([Attempt(problem, "red", []) for problem in problems], Context())
    assert texts == ["[image]Colour?red"] * 2
