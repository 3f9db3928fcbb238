"""`etude.trl` on its own, as a script uses it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from chat_models import TAGS, byte_tokenizer
from datasets import Dataset
from peft import LoraConfig
from small_runs import save_model
from tiny_models import make_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EarlyStoppingCallback,
    TrainerCallback,
)
from transformers.trainer_utils import get_last_checkpoint

from etude import EtudeError, evaluate
from etude.trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from etude.trl.script import train_from_yaml

ROWS = Dataset.from_dict({"prompt": [f"{n}+1?" for n in range(8)]})
USUAL = {"max_steps": 4, "num_generations": 4, "max_completion_length": 5, "learning_rate": 3e-3, "logging_steps": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


def digits(completions, **_):
    return [sum(int(c) for c in text if c.isdigit()) / 10 for text in completions]


def make(base, out="out", rewards=digits, parts=None, **settings):
    return GRPOTrainer(base, rewards, GRPOConfig(out, **USUAL | settings), ROWS, **parts or {})


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def history(trainer):
    return [{k: v for k, v in row.items() if "time" not in k} for row in trainer.state.log_history if "reward" in row]


class StopAt(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3


def test_a_callback_stops_the_run_and_it_resumes_from_any_checkpoint(base):
    whole = make(base, "whole", beta=0.1, max_steps=6)
    whole.train()
    settings = {"beta": 0.1, "max_steps": 6, "save_steps": 2}
    assert make(base, parts={"callbacks": [StopAt()]}, **settings).train().global_step == 3
    assert get_last_checkpoint("out") == "out/checkpoint-3"
    for checkpoint in (True, "out/checkpoint-2"):
        resumed = make(base, **settings)
        resumed.train(resume_from_checkpoint=checkpoint)
        assert torch.equal(weights(resumed.model), weights(whole.model))
        assert history(resumed) == history(whole)


def test_an_adaptive_entropy_bonus_resumes_with_its_weight(base):
    settings = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.25, "save_steps": 2}
    (whole := make(base, **settings)).train()
    (resumed := make(base, **settings)).train("out/checkpoint-2")
    assert [row["entropy_coef"] for row in history(resumed)] == [0.25, 0.5, 0.75, 1.0]
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_training_again_starts_afresh_and_keeps_the_earlier_run(base):
    with pytest.raises(ValueError, match="no checkpoint"):
        make(base).train(resume_from_checkpoint=True)
    make(base).train()
    assert make(base, max_steps=2).train().global_step == 2
    assert len(Path("out/etude-run-1/metrics.jsonl").read_text().splitlines()) == 4
    assert get_last_checkpoint("out") == "out/checkpoint-2"


def test_an_adapter_is_saved_and_named_sets_are_evaluated(base):
    parts = {"peft_config": LoraConfig(r=2, task_type="CAUSAL_LM"), "eval_dataset": {"test": ROWS, "few": ROWS.take(2)}}
    trainer = make(base, parts=parts, eval_strategy="steps", eval_steps=2, eval_on_start=True)
    trainer.train()
    assert [row["step"] for row in trainer.state.log_history if "eval_few_reward" in row] == [0, 2, 4]
    last = next(row for row in reversed(trainer.state.log_history) if "eval_reward" in row)
    assert trainer.evaluate()["eval_test_rewards/digits/mean"] == last["eval_test_reward"]
    trainer.save_model("saved")
    ids = torch.tensor([[1, 2, 3]])
    logits = [AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in ("saved", base)]
    assert torch.allclose(logits[0], trainer.model(ids).logits, atol=1e-5)
    assert not torch.allclose(*logits, atol=1e-3)


def test_early_stopping_ends_with_the_best_model(base):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    settings |= {"metric_for_best_model": "reward", "greater_is_better": False, "max_steps": 40, "save_total_limit": 2}
    trainer = make(base, parts={"eval_dataset": ROWS, "callbacks": [EarlyStoppingCallback(2)]}, **settings)
    assert trainer.train().global_step == trainer.state.best_global_step + 4
    assert trainer.evaluate()["eval_reward"] == trainer.state.best_metric
    kept = {trainer.state.best_model_checkpoint, f"out/checkpoint-{trainer.state.global_step}"}
    assert set(map(str, Path("out").glob("checkpoint-*"))) == kept


def test_a_run_is_extended_with_a_transformed_data_set_and_evaluated_later(base):
    seen = []

    def watching(prompts, completions, trainer_state, **_):
        seen.append((prompts[0][0], trainer_state.global_step))
        return digits(completions)

    rows = ROWS.with_transform(lambda batch: {"prompt": [f"+{prompt}" for prompt in batch["prompt"]]})
    for steps in (1, 2):
        args = GRPOConfig("out", **USUAL | {"max_steps": steps, "save_steps": steps, "eval_strategy": "steps"})
        GRPOTrainer(base, watching, args, rows, rows).train(resume_from_checkpoint=steps > 1)
    assert {first for first, _ in seen} == {"+"}
    assert seen[-1][1] == 2
    with pytest.raises(EtudeError, match=r"data\.eval was a Python object.* So was reward\.use"):
        evaluate("out/checkpoint-1")
    assert evaluate("out/checkpoint-1", eval=ROWS, reward=digits)["problems"] == 8


def test_reward_models_async_rewards_and_skipped_rows_are_weighted_together(base):
    judge = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    judge.save_pretrained("critic")
    AutoTokenizer.from_pretrained(base).save_pretrained("critic")

    async def some(prompts, **_):
        return [1.0 if prompt < "4" else None for prompt in prompts]

    args = RLOOConfig("out", **USUAL | {"max_steps": 1, "per_device_train_batch_size": 32, "reward_weights": [1, 2, 3]})
    trainer = RLOOTrainer(AutoModelForCausalLM.from_pretrained(base), [judge, "critic", some], args, ROWS)
    trainer.train()
    row = trainer.state.log_history[0]
    assert row["rewards/critic/mean"] == pytest.approx(row[f"rewards/{Path(base).name}/mean"])
    assert row["reward"] == pytest.approx(3 * row["rewards/critic/mean"] + 3 / 2, abs=1e-5)


def test_tools_are_offered_in_a_conversation():
    def add(a: int) -> int:
        """Add one.

        Args:
            a: A number.
        """

    seen, tokenizer = [], byte_tokenizer(TAGS)
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=1024)
    rows = Dataset.from_dict({"prompt": [[{"role": "user", "content": "?"}]] * 2})
    reward = lambda completions, **_: seen.extend(completions) or [0.0] * len(completions)  # noqa: E731
    trainer = GRPOTrainer(model, reward, GRPOConfig("out", **USUAL), rows, processing_class=tokenizer, tools=[add])
    trainer.train()
    assert (seen[0][-1]["role"], trainer.state.log_history[0]["tools/call_frequency"]) == ("assistant", 0)
    assert trainer.state.log_history[0]["num_tokens"] > 8 * len("Add one.") * 10


def test_etudes_methods_are_one_argument_away(base):
    make(base, etude={"optim.lr": "auto", "curriculum": "curator", "rollout": {"stop": "1"}}).train()
    row = json.loads(Path("out/etude-run/metrics.jsonl").read_text().splitlines()[-1])
    assert {"moved", "curriculum/chosen"} <= set(row)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repetition_penalty": 2, "top_entropy_quantile": 0.2}, "penalty=2 is not supported. It.*quantile=0.2"),
        ({"loss_type": "ppo"}, "loss_type='ppo' is not supported. Use one of: grpo"),
        ({"optim": "sgd"}, "optim='sgd' is not supported"),
        ({"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"pow": 2}}, "'polynomial' cannot be made"),
        ({"generation_kwargs": {"num_beams": 2}}, "generation_kwargs='num_beams'"),
        ({"num_generations": 3}, r"must be divisible by num_generations \(3\)"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "would span two generations"),
        ({"per_device_train_batch_size": 64}, "has 8 rows, and one generation takes 16"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(base, settings, message):
    with pytest.raises(EtudeError, match=message):
        make(base, **settings).train()


def test_a_subclasss_own_loss_is_not_ignored(base):
    with pytest.raises(EtudeError, match=r"Mine.compute_loss would never be called"):
        type("Mine", (GRPOTrainer,), {"compute_loss": lambda *_: 0})(base, digits)


@pytest.fixture
def yaml_file(base):
    Path("data").mkdir()
    ROWS.to_json("data/train.jsonl")
    Path("yaml_rewards.py").write_text("def length(completions, **_):\n    return [len(c) for c in completions]")
    lines = [f"model_name_or_path: {base}", "dataset_name: data", "reward_funcs: [yaml_rewards.length]"]
    lines += ["warmup_ratio: 0.5", "torch_dtype: bfloat16", "lora_target_modules: q_proj"]
    lines += ["output_dir: out", "learning_rate: 1e-3", "eval_strategy: no", "max_steps: 9", "max_completion_length: 4"]
    Path("grpo.yaml").write_text("\n".join([*lines, "use_peft: true", "lora_r: 2"]))
    return "grpo.yaml"


def test_the_command_takes_trls_yaml_without_trl(yaml_file):
    without_trl = "import sys; sys.modules['trl'] = None; from etude.cli import main; main()"
    words = ["train", "--config", yaml_file, "--max_steps", "2", "optim.max_grad_norm=0.5"]
    ran = subprocess.run([sys.executable, "-c", without_trl, *words], capture_output=True, text=True)
    assert "Finished step 2" in ran.stderr
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    settings = json.loads(Path("out/etude-run/manifest.json").read_text())["settings"]
    assert (settings["optim.lr"], settings["optim.max_grad_norm"], settings["optim.warmup_steps"]) == (1e-3, 0.5, 1)


def test_a_mixture_of_data_sets_trains_an_adapter_on_8_bit_weights(yaml_file):
    pytest.importorskip("bitsandbytes")
    mixture = "datasets: [{path: data, fraction: 3}, {path: data, fraction: 1}]"
    Path(yaml_file).write_text(f"{Path(yaml_file).read_text()}\n{mixture}\nload_in_8bit: true")
    train_from_yaml([yaml_file, "max_steps=1", "num_generations=8"])
    assert json.loads(Path("out/checkpoint-1/trainer_state.json").read_text())["epoch"] == pytest.approx(1 / 11)
    assert Path("out/adapter_model.safetensors").is_file()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("learning_rat=1", "Did you mean 'learning_rate'"),
        ("learning_rate=fast", "must be a number"),
        ("max_steps=many", "must be a whole number"),
        ("eval_strategy=steps", "no split 'test'"),
        ("reward_funcs=length", "Unknown reward 'length'"),
        ("dataset_name=data/none", "Cannot load the data"),
    ],
)
def test_a_bad_yaml_setting_is_named(yaml_file, change, message):
    with pytest.raises(EtudeError, match=message):
        train_from_yaml([yaml_file, change])
