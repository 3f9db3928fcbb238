"""Configs as Unsloth's notebooks and earlier versions of TRL write them."""

import dataclasses
from types import SimpleNamespace

import pytest

from etude import EtudeError
from etude.config import load_config
from etude.trl import GRPOConfig, RLOOConfig
from etude.trl.steps import StepPlan
from etude.trl.translation import training_settings


def settings_of(args):
    return load_config(training_settings(args, StepPlan.of(args, 8)) | (args.etude or {}))


def test_a_notebooks_config_becomes_the_settings_that_it_means():
    params = SimpleNamespace(min_p=0.1, top_p=1.0, top_k=-1, seed=7, stop=["END"], max_tokens=16, stop_token_ids=[])
    args = GRPOConfig(
        "out",
        vllm_sampling_params=params,
        temperature=0.9,
        max_prompt_length=200,
        warmup_ratio=0.1,
        max_steps=50,
        per_device_train_batch_size=1,
        optim="paged_adamw_8bit",
        unsloth_num_chunks=-1,
        overwrite_output_dir=True,
        etude={"seed": 3},
    )
    config = settings_of(args)
    rollout = config.rollout
    assert (rollout.min_p, rollout.top_k, rollout.temperature, rollout.max_tokens) == (0.1, 0, 0.9, 512)
    assert (rollout.stop, config.data.max_prompt_tokens, config.optim.warmup_steps, config.seed) == (
        ["END"],
        10**6,
        5,
        3,
    )
    assert (args.max_prompt_length, args.per_device_train_batch_size) == (200, 8)
    assert GRPOConfig("out", warmup_ratio=0.1, warmup_steps=7).warmup_steps == 7


def test_renamed_fields_set_todays_in_a_subclass_too():
    @dataclasses.dataclass
    class Mine(RLOOConfig):
        response_length: int = 0

    args = Mine("out", rloo_k=4, kl_coef=0.2, max_prompt_length=None, response_length=9, evaluation_strategy="epoch")
    assert (args.num_generations, args.beta, args.eval_strategy, args.etude) == (4, 0.2, "epoch", None)
    assert (args.response_length, args.max_completion_length) == (9, 512)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_generation": 4}, "GRPOConfig has no field 'num_generation'. Did you mean 'num_generations'"),
        ({"total_episodes": 99}, "Use max_steps"),
        ({"vllm_guided_decoding_regex": "a+"}, "Use a reward for the format"),
        ({"vllm_sampling_params": {"presence_penalty": 1.5}}, "sets presence_penalty.*Use temperature"),
        ({"vllm_sampling_params": {"top_p": 0.5}, "top_p": 0.9}, "sets top_p to 0.5, and it is also given as 0.9"),
        ({"warmup_ratio": 1}, "use warmup_steps"),
    ],
)
def test_any_other_field_is_refused_with_what_to_use(fields, message):
    with pytest.raises(EtudeError, match=message):
        GRPOConfig("out", **fields)


def test_the_older_fields_for_the_hub_name_the_repository_and_its_token():
    args = GRPOConfig("runs/out", push_to_hub_organization="team", push_to_hub_token="given")
    assert (args.hub_model_id, args.hub_token) == ("team/out", "given")
    assert GRPOConfig("out", push_to_hub_model_id="tuned").hub_model_id == "tuned"
