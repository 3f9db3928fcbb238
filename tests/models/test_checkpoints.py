"""Checkpoints that are easily read wrongly without a word: quantised, base, thinking and tied ones."""

import json
from pathlib import Path

import pytest
import torch
from chat_models import PLAIN, byte_tokenizer
from families import FAMILIES, TEXT, save, tokenizer_of
from safetensors.torch import load_file, save_file
from tiny_models import make_model, relative_error, take_gradient
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    GenerationConfig,
)

import etude
from etude.config import load_config
from etude.jobs.inspection import inspect_rows
from etude.models.prompts import Prompter
from etude.models.source import ModelSource
from etude.types import Problem

IDS = torch.arange(40, 60)[None]
QWEN = FAMILIES["Qwen3"]


def train(model, **settings):
    usual = {
        "data": [{"prompt": "Why?"}],
        "reward": lambda completion: sum(map(ord, completion)) % 7,
        "rollout": {"problems": 1, "group": 3, "max_tokens": 3},
        "optim.lr": 0.01,
        "optim.dtype": "float32",
        "curriculum": "uniform",
        "device": "cpu",
    }
    return etude.train(model=model, steps=1, out="run", **usual | settings)


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def declare(folder, **quantization):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization}))


@pytest.fixture
def fp8(monkeypatch):
    """Load as on a card that has FP8, where transformers keeps the weights as they are stored."""
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)
    weights = load_file(f"{save(QWEN, 'fp8')}/model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[f"{name}_scale_inv"] = scale.repeat(*(side // 16 for side in weights[name].shape))
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    save_file(weights, "fp8/model.safetensors", {"format": "pt"})
    declare("fp8", quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    return "fp8"


def test_fp8_weights_keep_their_scales_and_are_saved_whole(fp8):
    dense = logits(save(QWEN, "dense"))
    loaded = ModelSource(fp8, None, load_config({"device": "cpu", "optim.dtype": "float32"})).load()
    assert relative_error(loaded.network(IDS).logits, dense) < 0.1
    saved = train(fp8, **{"optim.lr": 1e-5}).model
    assert not hasattr(AutoConfig.from_pretrained(saved), "quantization_config")
    assert 0 < relative_error(logits(saved), loaded.network(IDS).logits) < 0.01


def test_a_loaded_model_with_fp8_weights_and_an_unknown_method_are_refused(fp8):
    with pytest.raises(etude.EtudeError, match=r"holds fp8 weights.*Give its name"):
        train(AutoModelForCausalLM.from_pretrained(fp8))
    declare(fp8, quant_method="exl9")
    with pytest.raises(etude.EtudeError, match="quantised with exl9"):
        train(fp8)


@pytest.fixture
def four_bit():
    tokenizer_of(QWEN).save_pretrained("small")
    config = AutoConfig.for_model("qwen3", **TEXT | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32})
    AutoModelForCausalLM.from_config(config).save_pretrained("dense")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained("dense", quantization_config=nf4).save_pretrained("small")


def test_the_gradient_passes_through_four_bit_weights_after_sampling(four_bit):
    config = load_config({"device": "cpu", "optim.dtype": "float32", "optim.lora_rank": 2})
    source, gradients = ModelSource("small", None, config), []
    for policy in (source.load(), source.load_dequantized()):
        with torch.no_grad():
            policy.network(IDS)
        policy.network(IDS).logits.logsumexp(-1).sum().backward()
        gradients.append(take_gradient(policy))
    assert relative_error(*gradients) < 1e-3


def test_a_four_bit_checkpoint_needs_an_adapter_which_merges_into_whole_weights(four_bit):
    with pytest.raises(etude.EtudeError, match=r"cannot be trained.*optim\.lora_rank=16"):
        train("small")
    assert not Path("run").exists()
    run = train("small", **{"optim.lora_rank": 2})
    trained = ModelSource(str(run.model), None, load_config({"device": "cpu"})).load().network(IDS).logits
    merged = logits(etude.export(run.path, merge=True, out="merged"))
    assert relative_error(merged, trained) < 0.1 * relative_error(logits("dense"), trained)


def test_a_base_model_stops_at_its_templates_end_of_turn():
    rows = [{"prompt": "Why?", "completion": "7"}]
    warm = {"data": rows, "steps": 30, "lr": 0.02, "batch": 1}
    run = train(save(FAMILIES["Qwen2.5"], "base"), warm_start=warm, **{"rollout.temperature": 0.1})
    assert run.metrics[-1]["tokens"] == 3 * 2
    end = tokenizer_of(FAMILIES["Qwen2.5"]).convert_tokens_to_ids("<|im_end|>")
    assert end in GenerationConfig.from_pretrained(run.model).eos_token_id


@pytest.mark.parametrize("reward", ["math", "exact"])
def test_a_thought_that_the_prompt_opened_earns_nothing_until_it_is_closed(reward):
    replies = ["42", "Perhaps \\boxed{42}, but", "Perhaps 41.\n</think>\n42"]
    rows = [{"prompt": "Six sevens?", "answer": "42", "completion": reply} for reply in replies]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"model": save(FAMILIES["Qwen3.5"], "base"), "data.train": "rows.jsonl", "reward.use": reward}
    assert [row["reward"] for row in inspect_rows(settings)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("Qwen3", "<think>5</think>7<|im_end|>"),
        ("Mistral 3", "[THINK]5[/THINK]7</s>"),
        ("Gemma 4", "<|channel>thought\n5<channel|>7<turn|>"),
        ("gpt-oss", "<|channel|>analysis<|message|>5<|end|><|start|>assistant<|channel|>final<|message|>7<|return|>"),
    ],
)
def test_the_special_tokens_around_a_thought_reach_the_reward_as_tags(family, written):
    tokenizer = tokenizer_of(FAMILIES[family])
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    prompter = Prompter(tokenizer)
    assert prompter.transcribe([prompter.encode_text(written)]) == ["<think>5</think>7"]


def test_an_adapter_on_tied_embeddings_is_saved_as_it_was_trained():
    tokenizer = byte_tokenizer(PLAIN)
    model = make_model(vocab_size=len(tokenizer)).cpu()
    before = model(IDS).logits
    lora = {"optim.lora_rank": 2, "optim.lora_targets": ["q_proj", "lm_head"]}
    saved = logits(train(model, tokenizer=tokenizer, **lora).model)
    assert relative_error(saved, model(IDS).logits) < 1e-4 < relative_error(saved, before)


def test_an_image_text_model_that_trains_in_16_bits_loads_back_unrounded():
    base = save(FAMILIES["Qwen3.5"], "base")
    saved = AutoModelForImageTextToText.from_pretrained(train(base, **{"optim.dtype": "bfloat16"}).model)
    assert {weight.dtype for weight in saved.parameters()} == {torch.float32}
    tower = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32).model.visual
    assert all(map(torch.equal, tower.parameters(), saved.model.visual.parameters()))


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('No system turn.') }}"], ids=["drops", "refuses"])
def test_a_template_with_no_system_role_gets_that_text_from_the_user(otherwise):
    turn = "{% if m.role == 'system' %}" + otherwise + "{% else %}[{{ m.content }}]{% endif %}"
    prompter = Prompter(byte_tokenizer("{% for m in messages %}" + turn + "{% endfor %}"), "Be brief.")
    prompter.offer(instructions="Call f.")
    assert prompter.render(Problem("Why?", None, {}, "here")) == "[Be brief.\n\nCall f.\n\nWhy?]"
