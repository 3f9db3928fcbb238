"""The drop-in beside the real TRL."""

import copy
import dataclasses
import inspect
import math
import random

import pytest
import torch
from datasets import Dataset
from families import FAMILIES, tokenizer_of
from small_runs import save_model
from tiny_models import make_model, relative_error
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import etude.trl
from etude.engines.local import LocalEngine
from etude.learner.optimizer import Optimizer
from etude.models.prompts import Prompter
from etude.trl import trainer as trainer_module
from etude.trl.fields import HARMLESS, MAPPED, REFUSED, UNUSED

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")
USUAL = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
USUAL |= {"gradient_checkpointing": False, "num_generations": 4, "max_completion_length": 6}
PROMPTS = ["1+1?", "22+3?", "4*5+6?", "7?"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_every_field_and_argument_of_trls_is_here_with_its_default(name):
    def defaults(library):
        fields = dataclasses.fields(getattr(library, f"{name}Config"))
        return {field.name: field.default for field in fields if field.name != "etude"}

    assert defaults(etude.trl) == defaults(trl)
    kinds = [[field in kind for kind in (MAPPED, HARMLESS, UNUSED, REFUSED)] for field in defaults(trl)]
    assert [field for field, kind in zip(defaults(trl), kinds, strict=True) if sum(kind) != 1] == []
    ours, theirs = (list(inspect.signature(getattr(side, f"{name}Trainer")).parameters) for side in (etude.trl, trl))
    assert ours == theirs


def digits(completions, **_):
    return [sum(int(c) for c in text if c.isdigit()) / 10 for text in completions]


def lengths(completions, **_):
    return [len(text) if len(text) != 3 else math.nan for text in completions]


def fixed_reply(prompt, number):
    """Ends in the stop token, or is cut off."""
    rng = random.Random(f"{prompt} {number}")
    length = rng.randint(1, 6)
    return [rng.randrange(1, 14) for _ in range(length)] + [0] * (length < 6)


class Recorder(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))


def train_on_fixed_replies(side, name, base, monkeypatch, **settings):
    """Each update's gradient, and the trainer. With a mode of correction, the sampler's figures are off by `error`."""
    corrects = "vllm_importance_sampling_mode" in settings
    model, tokenizer, recorder = (
        AutoModelForCausalLM.from_pretrained(base),
        AutoTokenizer.from_pretrained(base),
        Recorder(),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    usual = {"per_device_train_batch_size": 16, "max_steps": 3, "num_iterations": 3, "shuffle_dataset": False}
    usual |= {"learning_rate": 3e-3, "max_grad_norm": 0.0, "adam_epsilon": 1e-3}
    args = getattr(side, f"{name}Config")(side.__name__, **USUAL | usual | settings)
    data, callbacks = Dataset.from_dict({"prompt": PROMPTS}), [recorder] if side is trl else []
    rewards = [digits, lengths] if "reward_weights" in settings else digits
    trainer = getattr(side, f"{name}Trainer")(model, rewards, args, data, None, tokenizer, callbacks=callbacks)

    def their_generate(input_ids, attention_mask, **_):
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        replies = [fixed_reply(prompt, index % 4) for index, prompt in enumerate(prompts)]
        return torch.cat([input_ids, torch.tensor([[*r, *[0] * (6 - len(r))] for r in replies])], 1)

    def error(ids):
        return (ids % 5 - 2) * 0.15 * corrects

    def their_loss(model, inputs):
        sampled = inputs["old_per_token_logps"] + error(inputs["completion_ids"])
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "use_vllm", True)
            return trl.GRPOTrainer._compute_loss(trainer, model, inputs | {"sampling_per_token_logps": sampled})

    def our_correction(args, model, usual=trainer_module.engine_settings):
        """vLLM's settings on the engine in process, which corrects only batches that are sampled ahead."""
        args = dataclasses.replace(args, use_vllm=True, etude={"engine.use": "local"})
        return usual(args, model) | {"engine.use": "local", "engine.queue_depth": 1}

    def our_generate(engine, rollouts, sampling, pause_at=None):
        for index, rollout in enumerate(rollouts):
            rollout.tokens, rollout.version = fixed_reply(rollout.prompt, index % 4), engine._version
            ids = torch.tensor([rollout.prompt + rollout.tokens])
            logprobs = (model(ids).logits[0, :-1] / sampling.temperature).log_softmax(-1).gather(1, ids[0, 1:, None])
            rollout.logprobs = (logprobs[:, 0] + error(ids[0, 1:]))[len(rollout.prompt) - 1 :].tolist()
            rollout.finish = "stop" if rollout.tokens[-1] == 0 else "length"

    def step(optimizer, rate, usual=Optimizer.step):
        recorder.on_pre_optimizer_step(None, None, None, model)
        return usual(optimizer, rate)

    with monkeypatch.context() as patch:
        patch.setattr(model, "generate", their_generate)
        patch.setattr(LocalEngine, "generate", our_generate)
        patch.setattr(Optimizer, "step", step)
        if corrects:
            patch.setattr(
                *(trainer, "_compute_loss", their_loss)
                if side is trl
                else (trainer_module, "engine_settings", our_correction)
            )
        if getattr(trainer, "ref_model", None) is not None:
            trainer.ref_model.load_state_dict(copy.deepcopy(model.state_dict()))
        trainer.train()
    return recorder.gradients, trainer


def corrected(mode):
    bounds = {"vllm_importance_sampling_clip_min": 0.8, "vllm_importance_sampling_clip_max": 1.3}
    return {"vllm_importance_sampling_mode": mode} | bounds


CASES = [("GRPO", {"loss_type": loss}) for loss in ("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "vespo")] + [
    ("GRPO", {"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.02}),
    ("GRPO", {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02, "epsilon_high": 0.03}),
    ("GRPO", {"loss_type": "cispo", "epsilon_high": 1.1, "scale_rewards": "none"}),
    ("GRPO", {"scale_rewards": "batch", "delta": 1.1, "epsilon": 0.05, "temperature": 0.7}),
    ("GRPO", {"beta": 0.5, "mask_truncated_completions": True, "warmup_steps": 1, "lr_scheduler_type": "cosine"}),
    (
        "GRPO",
        {
            "beta": 0.5,
            "use_bias_correction_kl": False,
            "sync_ref_model": True,
            "ref_model_sync_steps": 1,
            "num_iterations": 1,
        },
    ),
    ("GRPO", {"entropy_coef": 0.3, "weight_decay": 5.0}),
    ("GRPO", {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "num_iterations": 2}),
    ("GRPO", {"reward_weights": [1.0, 0.3], "multi_objective_aggregation": "normalize_then_sum"}),
    ("GRPO", {"off_policy_mask_threshold": 0.02, "loss_type": "sapo", "lr_scheduler_type": "polynomial"}),
    ("GRPO", {"use_adaptive_entropy": True, "entropy_target": 9, "entropy_coef_delta": 0.2, "entropy_coef_max": 0.3}),
    ("GRPO", corrected("sequence_mask") | {"beta": 2.0}),
    ("GRPO", corrected("token_truncate") | {"off_policy_mask_threshold": 0.02}),
    ("GRPO", corrected("token_mask") | {"loss_type": "vespo"}),
    ("RLOO", {"beta": 0.0}),
    ("RLOO", {"beta": 0.5, "num_iterations": 1, "reward_clip_range": (0.2, 1.5), "normalize_advantages": True}),
]


@pytest.mark.parametrize(("name", "settings"), CASES, ids=lambda value: str(value).replace(" ", ""))
def test_each_update_has_trls_gradient(name, settings, base, monkeypatch):
    (ours, our), (theirs, their) = (
        train_on_fixed_replies(s, name, base, monkeypatch, **settings) for s in (etude.trl, trl)
    )
    assert len(ours) == len(theirs) == 3
    assert max(map(relative_error, ours, theirs)) < 2e-3
    weights = [torch.cat([w.detach().flatten() for w in trainer.model.parameters()]) for trainer in (our, their)]
    assert relative_error(*weights) < 1e-4
    first, expected = our.state.log_history[0], their.state.log_history[0]
    shared = [key for key in expected if key.startswith(("completions/", "rewards/", "num_tokens", "epoch", "step"))]
    shared = [key for key in (*shared, "reward_std" * (name == "GRPO"), "reward") if key and key != "step_time"]
    assert {key: first.get(key) for key in shared} == pytest.approx({key: expected[key] for key in shared}, rel=1e-4)


def test_a_mixtures_routers_get_trls_gradient_in_8_bits(base, monkeypatch):
    pytest.importorskip("bitsandbytes")
    make_model("mixtral", vocab_size=20, eos_token_id=0, router_aux_loss_coef=5.0).save_pretrained("mixture")
    AutoTokenizer.from_pretrained(base).save_pretrained("mixture")
    (ours, our), (theirs, their) = (
        train_on_fixed_replies(side, "GRPO", "mixture", monkeypatch, optim="adamw_8bit") for side in (etude.trl, trl)
    )
    assert max(map(relative_error, ours, theirs)) < 2e-3
    logged = [sum(row.get("aux_loss", 0) for row in trainer.state.log_history) for trainer in (our, their)]
    assert logged[0] == pytest.approx(logged[1], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("Qwen3", "<think>\nmaybe 5\n</think>\n\n4<|im_end|>"),
        ("Qwen3", '<tool_call>{"name": <|im_end|>'),
        ("gpt-oss", "<|channel|>analysis<|message|>5?<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>"),
    ],
)
def test_a_reward_is_shown_the_message_that_trl_shows(family, reply, monkeypatch):
    tokenizer, seen = trl.add_response_schema(tokenizer_of(FAMILIES[family])), []
    ids, messages = tokenizer.encode(reply, add_special_tokens=False), [{"role": "user", "content": "2+2?"}]

    def generate(engine, rollouts, sampling, pause_at=None):
        for rollout in rollouts:
            rollout.tokens, rollout.logprobs, rollout.finish = list(ids), [0.0] * len(ids), "stop"

    def reward(system, **given):
        seen.extend(given["completions"])
        return [0.0] * len(system)

    monkeypatch.setattr(LocalEngine, "generate", generate)
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=1024)
    args = etude.trl.GRPOConfig("out", **USUAL | {"per_device_train_batch_size": 4, "max_steps": 1})
    rows = Dataset.from_dict({"prompt": [messages], "system": ["Only the reward reads this column."]})
    trainer = etude.trl.GRPOTrainer(model, reward, args, rows, None, tokenizer)
    trainer.train()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert seen[0] == [trl.chat_template_utils.parse_response(tokenizer, ids, prefix=prompt)]
    assert Prompter(tokenizer).decode([ids[:-1]], prompt) == [seen[0][0]["content"]]
    assert trainer.state.num_input_tokens_seen == 4 * len(prompt + ids)


class Listener(TrainerCallback):
    def __init__(self):
        self.heard = []

    def __getattribute__(self, name):
        if name not in ("on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end", "on_train_end", "on_log"):
            return object.__getattribute__(self, name)
        return lambda args, state, control, **_: self.heard.append((name, state.global_step))


def script(side, base, **settings):
    """As a user writes it, but for the import."""
    data = Dataset.from_dict({"prompt": [f"{n}+1?" for n in range(11)]})
    args = side.GRPOConfig(output_dir=side.__name__, **USUAL | settings)
    trainer = side.GRPOTrainer(model=base, reward_funcs=digits, args=args, train_dataset=data, callbacks=[Listener()])
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {"num_train_epochs": 1.5, "logging_steps": 3},
        {"num_train_epochs": 1, "steps_per_generation": 2, "num_iterations": 2, "logging_steps": 0.5},
        {"num_train_epochs": 2, "gradient_accumulation_steps": 4, "steps_per_generation": 2},
        {"max_steps": 5, "generation_batch_size": 16, "per_device_train_batch_size": 4, "logging_strategy": "epoch"},
    ],
)
def test_a_script_takes_the_same_steps_and_its_callbacks_hear_the_same(base, settings):
    ours, theirs = (script(side, base, **settings) for side in (etude.trl, trl))
    heard = [[c for c in t.callback_handler.callbacks if type(c) is Listener][0].heard for t in (ours, theirs)]  # noqa: RUF015
    assert ours.state.global_step == theirs.state.global_step
    assert heard[0] == heard[1]


def test_a_script_learns_alike_on_both_sides(base):
    settings = {"max_steps": 24, "per_device_train_batch_size": 32, "learning_rate": 3e-3, "logging_steps": 8}
    ours, theirs = (
        [row["reward"] for row in script(s, base, **settings).state.log_history[:3]] for s in (etude.trl, trl)
    )
    assert theirs[-1] > 1.5 * theirs[0]
    assert ours == pytest.approx(theirs, rel=0.15)
