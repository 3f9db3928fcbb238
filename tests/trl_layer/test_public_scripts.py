"""What public scripts ask of `etude.trl` beyond a config and a trainer, on a machine that lacks much of it."""

import dataclasses
import json
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from chat_models import byte_tokenizer
from datasets import Dataset
from hub_mock import log_out
from peft import LoraConfig
from small_runs import save_model
from tiny_models import make_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from transformers.integrations import INTEGRATION_TO_CALLBACK

import etude.trl
from etude.trl import GRPOConfig, GRPOTrainer
from etude.trl.translation import sampling_settings

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = Dataset.from_dict({"prompt": [f"{n}+1?" for n in range(4)]})
USUAL = {"max_steps": 2, "num_generations": 4, "max_completion_length": 4, "learning_rate": 3e-3, "logging_steps": 1}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    log_out(monkeypatch)


def varied(completions, **_):
    return [sum(map(ord, text)) % 7 / 7 for text in completions]


def falling(completions, trainer_state, **_):
    return [score / 10 - trainer_state.global_step for score in varied(completions)]


def trained(base, rewards=varied, resume=None, callbacks=None, **settings):
    trainer = GRPOTrainer(base, rewards, GRPOConfig("out", **USUAL | settings), ROWS, ROWS, callbacks=callbacks)
    trainer.train(resume)
    return trainer


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def links():
    return sorted(path.name for path in Path("out").glob("checkpoint-*"))


@pytest.mark.parametrize("library", ["etude.trl", "trl"])
def test_a_projects_own_config_goes_through_the_parser_and_trains(base, library):
    trl = pytest.importorskip("trl")
    from etude.trl import ModelConfig, ScriptArguments, SFTTrainer, TrlParser, get_peft_config
    from etude.trl.rewards import think_format_reward

    assert (SFTTrainer, think_format_reward) == (trl.SFTTrainer, sys.modules["trl.rewards"].think_format_reward)

    @dataclasses.dataclass
    class Mine(sys.modules[library].GRPOConfig):
        system_prompt: str | None = None

    recipe = USUAL | {"output_dir": "out", "torch_dtype": "bfloat16", "warmup_ratio": 0.5, "bf16": True, "tf32": True}
    Path("recipe.yaml").write_text(json.dumps(recipe | {"system_prompt": "Hi", "overwrite_output_dir": True}))
    words = "--config recipe.yaml --use_peft --trust_remote_code --gradient_checkpointing --max_prompt_length 2"
    words += ' --scale_rewards none --generation_kwargs {"top_k":3} --etude {"seed":5}'
    _, args, model = TrlParser((ScriptArguments, Mine, ModelConfig)).parse_args_and_config(words.split())
    assert isinstance(args, Mine)
    assert (args.system_prompt, args.max_prompt_length) == ("Hi", 2)
    assert (model.torch_dtype, model.dtype, model.trust_remote_code) == ("bfloat16", "bfloat16", True)
    assert GRPOTrainer(base, varied, args, ROWS, peft_config=get_peft_config(model)).train().global_step == 2
    settings = json.loads(Path("out/etude-run/manifest.json").read_text())["settings"]
    wanted = {"seed": 5, "optim.warmup_steps": 1, "rollout.top_k": 3, "objective.scale_rewards": "none"}
    assert {key: settings[key] for key in wanted} == wanted


def test_without_trl_its_names_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ImportError, match="pip install trl"):
        from etude.trl import TrlParser  # noqa: F401
    assert not hasattr(etude.trl, "expit")


def test_what_the_machine_lacks_leaves_the_training_as_it_is(base, monkeypatch, capsys):
    class Absent(TrainerCallback):
        def __init__(self):
            raise RuntimeError("not installed")

    class LoggedOut(TrainerCallback):
        def on_log(self, *_, **__):
            raise ConnectionError("no key")

        on_train_begin = on_log

    plain = weights(trained(base).model)
    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "wandb", Absent)
    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "mlflow", LoggedOut)
    monkeypatch.setattr("etude.trl.machine.shutil", SimpleNamespace(which=lambda _: None))
    monkeypatch.setattr("etude.training.optimizing.find_spec", lambda _: None)
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    lacking = {"use_vllm": True, "report_to": ["wandb", "mlflow"], "push_to_hub": True, "deepspeed": "zero3.json"}
    lacking |= {"optim": "adamw_8bit", "fsdp": True, "generation_kwargs": {"use_cache": True, "num_beams": 1}}
    lacking |= {"model_init_kwargs": {"attn_implementation": "flash_attention_2", "device_map": "cuda:3"}}
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        server = {"vllm_mode": "server", "vllm_server_host": "127.0.0.1", "vllm_server_port": silent.getsockname()[1]}
        for mode in ({}, server):
            assert torch.equal(weights((trainer := trained(base, **lacking | mode)).model), plain)
    assert trainer.push_to_hub() is None
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained("out")), plain)
    told = capsys.readouterr().err
    causes = ["not installed", "no key", "own engine", "nothing answers", "no token", "deepspeed is not", "in 32 bits"]
    assert [cause for cause in causes if cause not in told] == []


def test_a_checkpoint_is_a_model_and_the_best_one_is_kept(base):
    trainer = trained(base, falling, max_steps=3, save_strategy="best", load_best_model_at_end=True, **EVALUATED)
    assert (links(), trainer.state.best_model_checkpoint) == (["checkpoint-1"], "out/checkpoint-1")
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-1")), weights(trainer.model))
    assert GRPOTrainer("out/checkpoint-1", varied, GRPOConfig("next", **USUAL), ROWS).train().global_step == 2


def test_a_callback_has_a_step_evaluated_and_saved(base):
    class Asking(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_evaluate = state.global_step == 1

    trainer = trained(base, [varied, varied], callbacks=[Asking()], save_strategy="no", eval_on_start=True)
    assert [row["step"] for row in trainer.state.log_history if "eval_reward" in row] == [0, 1]
    assert links() == ["checkpoint-1"]
    assert Path("out/checkpoint-1/model.safetensors").is_file()
    assert {"rewards/varied/mean", "rewards/varied_2/mean"} < {*trainer.state.log_history[1]}


@pytest.mark.parametrize(("schedule", "second"), [("reduce_lr_on_plateau", 3e-3), ("greedy", 6e-3)])
def test_a_plateau_lowers_the_rate_and_resumes_with_8_bit_moments(schedule, second):
    pytest.importorskip("bitsandbytes")
    byte_tokenizer("").save_pretrained("wide")
    make_model(vocab_size=len(byte_tokenizer("")), intermediate_size=160).save_pretrained("wide")
    settings = {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5, "min_lr": 0}}
    settings |= {"max_steps": 4, "save_steps": 2, "optim": "paged_adamw_8bit"} | EVALUATED
    whole, resumed = (trained("wide", falling, resume, **settings) for resume in (None, "out/checkpoint-2"))
    rates = [row["learning_rate"] for row in resumed.state.log_history if "learning_rate" in row]
    assert rates == pytest.approx([3e-3, second, second / 2, second / 4])
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_each_model_and_tokenizer_loads_with_its_own_options(monkeypatch):
    tokenizer, loads = byte_tokenizer("{{ opening }}{% for m in messages %}{{ m.content }}{% endfor %}"), {}
    policy = make_model(vocab_size=len(tokenizer)).bfloat16()
    critic = AutoModelForSequenceClassification.from_config(make_model(vocab_size=len(tokenizer), num_labels=1).config)
    for name, model in (("policy", policy), ("critic", critic)):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)

    def recorded(kind, name, options, usual=etude.trl.loading.pretrained):
        loads[name, kind is AutoTokenizer] = options.get("revision"), options["trust_remote_code"]
        return usual(kind, name, options)

    for module in ("loading", "reward_models"):
        monkeypatch.setattr(f"etude.trl.{module}.pretrained", recorded)
    options = {"model_init_kwargs": {"revision": "v2"}, "chat_template_kwargs": {"opening": "Be fair."}}
    args = GRPOConfig("out", trust_remote_code=True, etude={"optim.dtype": "bfloat16"}, **options)
    trainer = GRPOTrainer("policy", "critic", args, peft_config=LoraConfig(r=2))
    revisions = {"policy": "v2", "critic": None}
    assert loads == {(name, kind): (revisions[name], True) for name in revisions for kind in (False, True)}
    assert trainer.model.get_input_embeddings().weight.dtype == torch.bfloat16
    [score] = trainer.reward_funcs[0]([[{"role": "user", "content": "a"}]], [[{"role": "assistant", "content": "b"}]])
    assert [score] == trainer.reward_funcs[0](["Be fair.a"], ["b"])


def test_no_rounds_of_tools_means_none_and_a_tracker_is_sent_no_key():
    args = GRPOConfig("out", max_tool_calling_iterations=0, etude={"environment.args": {"api_key": "sk-123456789"}})
    assert sampling_settings(args)["tools.rounds"] == 0
    assert "sk-123456789" not in args.to_json_string()
