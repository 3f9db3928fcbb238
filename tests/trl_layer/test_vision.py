"""TRL's scripts for image-text models, in the drop-in and beside the real TRL."""

import os
from functools import cache
from pathlib import Path

import pytest
import torch
import vision_models
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny_models import relative_error
from transformers import AutoProcessor, AutoTokenizer, ProcessorMixin, TrainerCallback
from vision_models import picture

import etude.trl
from etude.engines.local import LocalEngine
from etude.learner.optimizer import Optimizer
from etude.models.image_text import vision_weights

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")
USUAL = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "gradient_checkpointing": False}
USUAL |= {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 3, "max_steps": 1}
USUAL |= {"shuffle_dataset": False, "learning_rate": 1e-3, "max_grad_norm": 0.0, "beta": 0.0}
ASKED = [{"role": "system", "content": "Look."}, {"role": "user", "content": "What?"}]
REPLIES = [[40, 41, 42], [50, 51, 52]]


def placed(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": "Is "}, *parts, {"type": "text", "text": " red?"}]}]


def rows(layout):
    """Two rows, which differ only in their pictures."""
    first, second, third = picture(0), picture(1, (16, 24)), picture(2)
    return Dataset.from_dict(
        {
            "image": {"prompt": [ASKED] * 2, "image": [first, second], "image_path": ["gone.png", "lost.png"]},
            "images": {"prompt": [ASKED] * 2, "images": [[first], [second, third]], "image": [third, first]},
            "places": {"prompt": [placed({"type": "image"})] * 2, "image": [first, second], "mask_image": [third] * 2},
            "text": {"prompt": [ASKED] * 2},
        }[layout]
    )


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: vision_models.save(name, tmp_path_factory.mktemp("vision")))


def alternating(completions, **_):
    return [float(number % 2) for number in range(len(completions))]


def trainer_of(side, model, data, name="GRPO", reward=alternating, settings=None, **arguments):
    args = getattr(side, f"{name}Config")(side.__name__, **USUAL | (settings or {}))
    return getattr(side, f"{name}Trainer")(model, reward, args, data, **arguments)


def gradients(trainer, monkeypatch):
    """Each trained weight's gradient in one update on fixed replies."""
    found = {}

    def record():
        found.update({name: w.grad.clone() for name, w in trainer.model.named_parameters() if w.grad is not None})

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            record()

    def our_generate(engine, rollouts, sampling, pause_at=None):
        for number, rollout in enumerate(rollouts):
            rollout.tokens, rollout.logprobs, rollout.finish = list(REPLIES[number % 2]), [-1.0] * 3, "length"

    def their_generate(input_ids, **_):
        return torch.cat([input_ids, torch.tensor(REPLIES * 2)], 1)

    with monkeypatch.context() as patch:
        if type(trainer).__module__.startswith("trl."):
            trainer.add_callback(Recorder())
            patch.setattr(trainer.model, "generate", their_generate)
        patch.setattr(LocalEngine, "generate", our_generate)
        patch.setattr(
            Optimizer, "step", lambda optimizer, rate, usual=Optimizer.step: record() or usual(optimizer, rate)
        )
        trainer.train()
    return {name: gradient for name, gradient in found.items() if gradient.norm() > 1e-6}


def script(side, folder, layout, name, kind):
    if kind == "named":
        return trainer_of(side, folder, rows(layout), name)
    model, processor = vision_models.load(folder), vision_models.load_processor(folder)
    processor.tokenizer.padding_side = "left"  # TRL needs this of a processor that it is given.
    for weight in vision_weights(model) if kind == "frozen" else ():
        weight.requires_grad_(False)
    if kind == "template":
        processor.chat_template = f"Be brief. {processor.chat_template}"
    targets = {"lora": "all-linear", "text lora": r".*(text|language)_model.*q_proj"}.get(kind)
    lora = targets and LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    torch.manual_seed(0)
    model = get_peft_model(model, lora) if lora else model
    # Without torchvision, a processor that also reads video is not whole, and cannot be saved.
    is_whole = getattr(processor, "video_processor", True) is not None
    return trainer_of(side, model, rows(layout), name, processing_class=processor if is_whole or side is trl else None)


@pytest.mark.parametrize(
    ("family", "layout", "name", "kind", "trains_tower"),
    [
        ("SmolVLM", "image", "GRPO", "named", True),
        ("SmolVLM", "places", "RLOO", "frozen", False),
        ("LLaVA", "image", "GRPO", "text lora", False),
        ("Qwen2.5-VL", "images", "GRPO", "lora", True),
        ("Gemma 3", "places", "RLOO", "template", True),
        ("Gemma 3", "text", "GRPO", "named", False),
    ],
)
def test_an_update_has_trls_gradient(family, layout, name, kind, trains_tower, checkpoint, monkeypatch):
    ours, theirs = (
        gradients(script(side, checkpoint(family), layout, name, kind), monkeypatch) for side in (etude.trl, trl)
    )
    assert ours.keys() == theirs.keys()
    assert any("vis" in key for key in ours) == trains_tower
    assert max(relative_error(ours[key], theirs[key]) for key in theirs) < 2e-3


def test_rewards_get_the_prompts_and_columns_that_trl_gives(checkpoint, monkeypatch):
    def plain(value):
        if isinstance(value, list | dict):
            return [plain(each) for each in (sorted(value.items()) if isinstance(value, dict) else value)]
        return (value[0], plain(value[1])) if isinstance(value, tuple) else getattr(value, "tobytes", lambda: value)()

    def reward(prompts, completions, image, mask_image, **_):
        seen.append(
            plain(
                [[[m["role"], [p.get("text") or p["image"] for p in m["content"]]] for m in each] for each in prompts]
            )
        )
        seen[-1].append(plain([completions, image, mask_image]))
        return alternating(completions)

    seen = []
    for side in (etude.trl, trl):
        gradients(trainer_of(side, checkpoint("SmolVLM"), rows("places"), reward=reward), monkeypatch)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen2.5-VL"])
def test_a_script_with_image_parts_trains_evaluates_resumes_and_saves_its_processor(family, checkpoint):
    def trainer(steps):
        data = [{"prompt": placed({"type": "image", "image": picture(seed)})} for seed in range(4)]
        settings = {"save_strategy": "steps", "max_steps": steps}
        lora = LoraConfig(r=2, target_modules="all-linear")
        return trainer_of(
            etude.trl, checkpoint(family), data[:2], settings=settings, eval_dataset=data[2:], peft_config=lora
        )

    first = trainer(1)
    assert first.evaluate()["eval_reward"] == 0.5
    first.train()
    assert any(w.any() for name, w in first.model.named_parameters() if "vis" in name and "lora_B" in name)
    second = trainer(2)
    assert second.train(resume_from_checkpoint=True).global_step == 2
    second.save_model("saved")
    assert {"adapter_model.safetensors", "processor_config.json", "tokenizer.json"} < {*os.listdir("saved")}
    if family == "SmolVLM":
        assert isinstance(second.processing_class, ProcessorMixin)
        assert AutoProcessor.from_pretrained("saved").image_seq_len == 4


def test_training_on_text_leaves_the_tower_as_it_was(checkpoint):
    model, tokenizer = vision_models.load(checkpoint("LLaVA")), AutoTokenizer.from_pretrained(checkpoint("LLaVA"))
    before = [weight.clone() for weight in vision_weights(model)]
    trainer_of(etude.trl, model, rows("text"), settings={"weight_decay": 1.0}, processing_class=tokenizer).train()
    assert all(map(torch.equal, before, vision_weights(model)))
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_prompt_that_is_already_text_is_refused_with_an_image(checkpoint):
    trainer = trainer_of(etude.trl, checkpoint("LLaVA"), [{"prompt": "USER: <image> What?", "image": picture(0)}] * 2)
    with pytest.raises(ValueError, match="needs messages as its prompt"):
        trainer.train()
    assert not Path("etude.trl/etude-run").exists()
