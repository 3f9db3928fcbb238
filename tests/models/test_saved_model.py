"""Whatever was done to the base, what is saved gives the trained model's logits in plain transformers or peft."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from small_runs import ROWS, contents, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude
from etude.runs.folder import RunFolder
from etude.trl import GRPOConfig, GRPOTrainer

IDS = torch.tensor([[1, 2, 3, 4, 5, 6]])
SMALL = {"data": ROWS, "rollout": {"problems": 2, "group": 4, "max_tokens": 3}, "optim.lr": 0.02, "steps": 1}


def noisy(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def is_adapter(folder):
    return Path(folder, "adapter_config.json").exists()


@torch.no_grad()
def logits(model):
    if isinstance(model, str | Path):
        model = (AutoPeftModelForCausalLM if is_adapter(model) else AutoModelForCausalLM).from_pretrained(str(model))
    return model.eval()(IDS).logits


def lora(model, name="default", **options):
    return get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options), name)


def rescaled(model, _):
    model = lora(model)
    next(layer for layer in model.modules() if hasattr(layer, "scale_layer")).scale_layer(9)
    return model


def with_added_tokens(model, tokenizer, **options):
    tokenizer.add_tokens(["<plan>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return lora(model, **options or {"modules_to_save": ["embed_tokens", "lm_head"]})


def with_trained_norm(model, _):
    (adapted := lora(model)).get_base_model().model.norm.requires_grad_(True)
    return adapted


def with_other_config(model, _):
    model.config.rms_norm_eps = 0.1
    changed = type(model)(model.config)
    changed.load_state_dict(model.state_dict())
    return lora(changed)


def with_layers_added_in_place(model, _):
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def trainer(model, tokenizer=None, **settings):
    usual = {"max_steps": 1, "max_completion_length": 3, "num_generations": 4, "learning_rate": 0.02, "bf16": False}
    args = GRPOConfig("out", **usual | settings, report_to="none", use_cpu=True)
    return GRPOTrainer(model, noisy, args, Dataset.from_list(ROWS), processing_class=tokenizer)


@pytest.mark.parametrize(
    ("prepare", "stays_an_adapter", "has_checkpoints"),
    [
        pytest.param(lambda model, _: lora(model), True, True, id="plain"),
        pytest.param(rescaled, False, False, id="rescaled"),
        pytest.param(lambda model, _: lora(model, init_lora_weights="pissa"), True, True, id="pissa"),
        pytest.param(lambda model, _: lora(model, init_lora_weights="pissa_niter_1"), False, True, id="fast pissa"),
        pytest.param(
            lambda model, _: lora(lora(model, init_lora_weights=False).merge_and_unload()), False, True, id="merged"
        ),
        pytest.param(with_added_tokens, False, True, id="added tokens"),
        pytest.param(lambda model, _: lora(model, trainable_token_indices=[2, 5]), True, True, id="trainable tokens"),
        pytest.param(partial(with_added_tokens, trainable_token_indices=[2, 5]), False, True, id="added and trainable"),
        pytest.param(with_trained_norm, False, True, id="trained norm"),
        pytest.param(with_other_config, False, True, id="config"),
        pytest.param(lambda model, _: lora(model, "mine"), False, False, id="named"),
        pytest.param(with_layers_added_in_place, False, False, id="add_adapter"),
    ],
)
def test_every_saved_form_is_the_trained_model(prepare, stays_an_adapter, has_checkpoints):
    tokenizer = AutoTokenizer.from_pretrained(save_model())
    model = prepare(AutoModelForCausalLM.from_pretrained(Path("base").absolute()), tokenizer)
    before = logits(model)
    (training := trainer(model, tokenizer)).train()
    training.save_model()
    saved = ["out", "out/etude-run/model", etude.export("out/etude-run", "merged", merge=True)]
    saved += [etude.export("out/checkpoint-1", "checkpoint")] if has_checkpoints else []
    assert not torch.allclose(logits(model), before, atol=1e-2)
    for folder in saved:
        assert torch.allclose(logits(folder), logits(model), atol=1e-4), folder
    assert is_adapter("out") == is_adapter("out/etude-run/model") == stays_an_adapter


def test_an_adapter_that_holds_resized_embeddings_loads():
    tokenizer = AutoTokenizer.from_pretrained(save_model())
    model = with_added_tokens(AutoModelForCausalLM.from_pretrained(Path("base").absolute()), tokenizer)
    model.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer.save_pretrained("adapter")
    assert torch.allclose(
        logits(etude.train(model="adapter", reward=noisy, **SMALL | {"steps": 0}).model), logits(model), atol=1e-5
    )


def test_qlora_is_saved_and_merged_on_the_quantised_base():
    settings = {"model": save_model(), "optim.lora_rank": 2, "optim.quantize": "nf4", "optim.dtype": "float32"}
    sampled = []

    class Keep(etude.Callback):
        def on_batch(self, groups):
            sampled.append(groups[0].rollouts[0])

    run = etude.train(reward=noisy, callbacks=[Keep()], **SMALL | settings | {"steps": 2, "checkpoint.every": 1})
    merged = AutoModelForCausalLM.from_pretrained(etude.export(run.path / "checkpoints/step-000001", merge=True))
    first = merged(torch.tensor([sampled[1].prompt])).logits[0, -1].log_softmax(-1)[sampled[1].tokens[0]]
    assert first.item() == pytest.approx(sampled[1].logprobs[0], abs=0.02)
    assert torch.allclose(logits(run.model), logits(etude.export(run.path, merge=True)), atol=0.1)


def test_an_adapter_outlives_the_extension_of_the_run_that_gave_its_base():
    etude.train(model="tiny", reward=noisy, out="a", **SMALL)
    settings = SMALL | {"model": "a/model", "reward": noisy, "out": "b", "optim.lora_rank": 2}
    trained = logits(etude.train(**settings).model)
    etude.train(model="tiny", reward=noisy, out="a", **SMALL | {"steps": 3})
    with pytest.raises(etude.EtudeError, match="the weights of the model have changed"):
        etude.train(**settings | {"steps": 2})
    assert torch.equal(logits("b/model"), trained)
    assert torch.equal(logits(etude.train(**settings | {"start_from": "b", "out": "c", "steps": 0}).model), trained)
    shutil.move("b", "moved")
    assert torch.allclose(logits(etude.export("moved", merge=True)), trained, atol=1e-5)


def test_an_adapter_is_not_put_on_a_base_that_has_changed():
    etude.train(model=save_model(), reward=noisy, eval=ROWS[:1], out="run", **SMALL, **{"optim.lora_rank": 2})
    trained = logits("run/model")
    shutil.copytree("base", "copy")
    save_model(seed=1)
    for use in (etude.export, lambda run: etude.evaluate(run, reward=noisy, eval=ROWS[:1])):
        with pytest.raises(etude.EtudeError, match="base have changed since the adapter"):
            use("run")
    assert torch.equal(logits(etude.export("run", model="copy")), trained)


def test_the_drop_in_alters_nothing_when_it_refuses_and_keeps_a_finished_run_that_it_goes_back_on():
    settings = {"model": save_model(), "max_steps": 2, "save_steps": 1}
    trainer(**settings).train()
    before = contents("out")
    with pytest.raises(etude.EtudeError, match=r"optim\.lr was .* without resume_from_checkpoint"):
        trainer(**settings, learning_rate=0.5).train("out/checkpoint-1")
    with RunFolder(Path("out/etude-run")).locked(), pytest.raises(etude.EtudeError, match="Another process"):
        trainer(**settings).train()
    assert contents("out") == before
    finished = logits("out/etude-run/model")
    trainer(**settings | {"max_steps": 3}).train("out/checkpoint-1")
    assert torch.equal(logits("out/etude-run/finished-000002/model"), finished)
