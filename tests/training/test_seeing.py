"""Whole jobs on rows with images."""

import io
import json
import re
import shutil
from pathlib import Path

import PIL.Image
import pytest
import torch
import vision_models
from chat_models import PLAIN, byte_tokenizer
from helpers import ROOT
from safetensors.torch import load_file
from small_runs import outcome
from transformers import AutoModelForImageTextToText
from vision_models import picture, plain_inputs

import etude
from etude.cli import app
from etude.jobs.inspection import inspect_rows
from etude.jobs.planning import plan_job
from etude.serving.terminal import TRAINED, Terminal
from etude.utils.console import printable

COLOURS = {"r": (255, 0, 0), "b": (0, 0, 255)}


def varied(completion, **_):
    return sum(map(ord, completion)) % 7 / 7


def job(family="LLaVA", **changes):
    if not Path("base").exists():
        vision_models.save(family, "base")
        rows = [{"question": "What?", "image": f"{n}.png" if n else None, "answer": "a"} for n in range(5)]
        for n in range(5):
            picture(n, (8 + 8 * n, 16)).save(f"{n}.png")
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model": "base", "data": "rows.jsonl", "reward": varied, "steps": 2, "out": "run", "optim.lr": 1e-3}
    return settings | {"rollout": {"problems": 3, "group": 4, "max_tokens": 3}, "imitation": False} | changes


def moved(folder="run/model"):
    """Whether the tower's weights, and the language model's, differ from the base's."""
    before, after = (vision_models.load(each).state_dict() for each in ("base", folder))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    return any("vis" in name for name in changed), any("layers" in name and "vis" not in name for name in changed)


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen3-VL"])
def test_the_defaults_learn_an_answer_that_only_the_picture_gives(family):
    rows = [
        {"question": "?", "image": PIL.Image.new("RGB", (16, 16), tuple(abs(v - 3 * n) for v in rgb)), "answer": name}
        for n in range(12)
        for name, rgb in COLOURS.items()
    ]
    model = vision_models.save(family, "base")
    run = etude.train(
        model=model,
        data=rows[4:],
        eval=rows[:4],
        reward="exact",
        steps=30,
        out="run",
        **{"rollout.max_tokens": 4, "imitation.lr": 3e-3},
    )
    assert run.metrics[-1]["eval_accuracy"] == 1 > run.metrics[0]["eval_accuracy"]
    swapped = [row | {"image": other["image"]} for row, other in zip(rows[:2], rows[1::-1], strict=True)]
    assert etude.evaluate("run", eval=swapped)["accuracy"] == 0

    # The saved model and its processor give the same answers in plain transformers.
    plain, processor = vision_models.load(run.model), vision_models.load_processor(run.model)
    for row in rows[:2]:
        content = [{"type": "image", "image": row["image"]}, {"type": "text", "text": "?"}]
        inputs = plain_inputs(processor, [{"role": "user", "content": content}])
        reply = plain.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert processor.tokenizer.decode(reply, skip_special_tokens=True).strip() == row["answer"]


@pytest.mark.parametrize("freezes", [True, False])
def test_one_setting_trains_the_tower_and_a_resumed_run_equals_an_unbroken_one(freezes):
    settings = job(**{"optim.freeze_vision": freezes, "steps": 3, "objective.kl": 0.1})
    etude.train(**settings | {"out": "whole"})
    etude.train(**settings | {"steps": 1})
    etude.train(**settings)
    assert outcome("run") == outcome("whole")
    assert moved() == (not freezes, True)


@pytest.mark.parametrize(
    "changes",
    [
        {"allocation": {"use": "two-level", "prefix": 1, "budget": 0.7, "warmup_steps": 1}},
        {"allocation": {"use": "vip", "budget": 0.7}},
        {"curriculum": {"use": "curator", "warmup_steps": 0, "candidates": 4, "payoff": "improvement"}},
        {"objective": {"use": "distill", "teacher": "base"}, "optim.dtype": "bfloat16"},
        {"optim.gradient_checkpointing": True, "optim.freeze_vision": False, "optim.dtype": "bfloat16"},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["LLaVA", "Qwen2.5-VL"])
def test_the_methods_work_on_images(family, changes):
    metrics = etude.train(**job(family, **changes)).metrics
    assert metrics[-1]["tokens"]
    assert all(row.get("sampler_gap", 0) < (0.1 if "optim.dtype" in changes else 1e-4) for row in metrics)


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("freezes", [True, False])
def test_an_adapter_trains_on_images_and_exports(quantize, freezes):
    settings = job(**{"optim.lora_rank": 2, "optim.quantize": quantize, "optim.freeze_vision": freezes})
    run = etude.train(**settings, eval="rows.jsonl", **{"data.processor_args": {"image_mean": [0.1] * 3}})
    adapter = load_file(run.model / "adapter_model.safetensors")
    assert any(weight.any() for name, weight in adapter.items() if "lora_B" in name and "language_model" in name)
    assert any(weight.any() for name, weight in adapter.items() if "lora_B" in name and "vision" in name) != freezes
    assert etude.evaluate("run", reward=varied)["reward"] == pytest.approx(run.metrics[-1]["eval_reward"])
    folder = etude.export("run", "merged", merge=True, check=False)
    assert AutoModelForImageTextToText.from_pretrained(folder).config.model_type == "llava"
    assert list(vision_models.load_processor(folder).image_processor.image_mean) == [0.1] * 3


def test_inspect_shows_each_images_size_and_cost():
    job("Qwen2.5-VL")
    rows = list(inspect_rows({"data.train": "rows.jsonl", "model": "base"}))
    assert "images" not in rows[0]
    assert (rows[2]["prompt"], rows[2]["images"]) == ("[image]What?", [{"width": 24, "height": 16, "tokens": 6}])
    assert rows[2]["tokens"] == rows[0]["tokens"] + 6 + 2  # The template puts a token on either side.
    assert list(inspect_rows({"data.train": "rows.jsonl"}))[2]["images"] == [{"width": 24, "height": 16}]


def test_the_plan_counts_the_images_and_a_trained_tower():
    job()
    frozen, trained = (
        plan_job({"model": "base", "data.train": "rows.jsonl", "optim.freeze_vision": freezes})
        for freezes in (True, False)
    )
    assert frozen["always"]["encoded images"] >= 4 * 4 * 32 * 4
    assert trained["always"]["Adam"] > frozen["always"]["Adam"]
    assert trained["update"]["vision tower"] > frozen["update"]["vision tower"] > 0


def test_a_prompt_that_its_image_makes_too_long_is_skipped_whole(capsys):
    settings = job("Qwen2.5-VL")
    lengths = [row["tokens"] for row in inspect_rows({"data.train": "rows.jsonl", "model": "base"})]
    etude.train(**settings | {"steps": 1, "data.max_prompt_tokens": lengths[2]})
    assert "Skipping 2 of 5 problems" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "tiny"}, r"rows\.jsonl, line 2, and 'tiny' cannot see"),
        ({"vision": False}, r"rows\.jsonl, line 2, and '.*base' cannot see"),
        ({"data": [{"question": "?", "image": picture(0, (900, 4))}]}, "row 1: .* refuses an image of 900 × 4"),
        ({"data.processor_args": {"max_pixel": 4}}, "Did you mean 'max_pixels'"),
    ],
)
def test_what_cannot_be_shown_is_refused_before_training(changes, message):
    with pytest.raises(etude.EtudeError, match=message):
        etude.train(**job("Qwen2.5-VL") | changes)
    assert not Path("run").exists()


def test_a_run_does_not_resume_on_other_pictures():
    etude.train(**job(steps=1))
    picture(9).save("3.png")
    with pytest.raises(etude.EtudeError, match=r"data\.train"):
        etude.train(**job())


class Screen:
    """It shows a new picture after each reply."""

    def reset(self, problem):
        self.turn = 0
        return [picture(problem.row["seed"]), "Look."]

    def step(self, reply):
        self.turn += 1
        return etude.Step(varied(reply), observation=[picture(self.turn, (8, 24)), "Now?"])


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen3-VL"])
def test_the_update_reads_a_later_turns_image_as_the_sampler_did(family):
    metrics = etude.train(**job(family, data=None, reward=None, environment={"use": Screen, "turns": 3})).metrics
    assert all(row["grad_norm"] > 0 and row["sampler_gap"] < 1e-4 for row in metrics[-2:])


def test_the_manuals_command_runs():
    [command] = re.findall(r"etude (train .*?)\n\n", (ROOT / "docs/images.md").read_text(), re.DOTALL)
    model = job("SmolVLM")["model"]
    for name in ("train", "test"):
        shutil.copy("rows.jsonl", f"{name}.jsonl")
    words = [f"model={model}" if w.startswith("model=") else w for w in command.split() if w != "\\"]
    app([*words, "steps=1", "rollout.problems=2"], standalone_mode=False)
    assert not vision_models.load_processor("runs/receipts/model").image_processor.do_image_splitting


@pytest.mark.parametrize("value", ["1.png", picture(0), [{"bytes": b"?", "path": None}]], ids=type)
def test_a_model_that_sees_is_not_left_blind_by_a_columns_name(value):
    settings = job(data=[{"question": "?", "Filename": value}], steps=1)
    with pytest.raises(etude.EtudeError, match=r"row 1 has an image in 'filename'.*data.images=\[auto,filename\]"):
        etude.train(**settings)
    assert etude.train(**settings | {"reward": lambda completion, Filename: varied(completion)}).metrics


def test_a_folder_of_classes_has_their_names_for_answers():
    for number, name in enumerate(("bath", "garden")):
        Path("classes", name).mkdir(parents=True)
        picture(number).save(f"classes/{name}/{number}.png")
    rows = inspect_rows({"data.train": "classes", "data.system": "Name it.", "data.answer": "label"})
    assert [(row["prompt"], row["answer"]) for row in rows] == [("[image]", "bath"), ("[image]", "garden")]


def test_piped_input_may_attach_an_image():
    etude.train(**job(steps=1))
    shutil.copy("2.png", "my photo.png")
    chat, output = etude.chat("run"), io.StringIO()
    Terminal({TRAINED: chat}, output).answer_lines(["/image my\\ photo.png\n", "What?\n", "What?\n"], False, False)
    replies = [printable(chat("What?", images=images)) for images in (["2.png"], [])]
    assert output.getvalue() == "".join(f"{reply}\n" for reply in replies)
    assert replies[0] != replies[1]


@pytest.mark.parametrize("has_images", [False, True])
def test_a_model_with_no_name_takes_its_processor_from_its_tokenizers_folder(has_images):
    settings = job(steps=1) | ({} if has_images else {"data.ignore": "image"})
    model = AutoModelForImageTextToText.from_config(vision_models.load("base").config)
    model.name_or_path = model.config.name_or_path = ""
    run = etude.train(**settings | {"model": model, "tokenizer": "base" if has_images else byte_tokenizer(PLAIN)})
    assert (run.model / "preprocessor_config.json").exists() == has_images
