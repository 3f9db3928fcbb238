"""Every family in the manual's table, from its checkpoint to the saved model."""

import re
from pathlib import Path

import pytest
import torch
from families import FAMILIES, load, save, tokenizer_of
from helpers import ROOT
from peft import PeftModel
from tiny_models import DEVICE, plain_logprobs, relative_error, take_gradient

import etude
from etude.config import load_config
from etude.engines import make_engine
from etude.envs.tool_calls import Call
from etude.envs.tool_format import CallFormat
from etude.learner.scoring import Scorer
from etude.models.prompts import Prompter
from etude.models.source import ModelSource
from etude.types import Problem, Rollout, Sample, Sampling

PARAMETERS = {"a": {"type": "integer", "description": "One."}, "b": {"type": "string", "description": "Other."}}
ADD = {"name": "add", "description": "Sums them.", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": ADD}]
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def problem(prompt, **row):
    return Problem(prompt, None, row, "here")


def test_the_manuals_table_is_this_one():
    rows = re.findall(r"^\| (.+?) \| (fused|packed|general) \| (.+?) \| (.+?) \|$", manual(), re.MULTILINE)
    assert rows == [
        (name, family.path, "its own" if family.native else "tags", "yes" if family.vision else "no")
        for name, family in FAMILIES.items()
    ]


def manual():
    return (ROOT / "docs/models.md").read_text(encoding="utf-8")


@each_family
def test_sampling_and_the_gradient_are_those_of_transformers(family):
    config = load_config({"model": save(family, "base"), "device": DEVICE, "optim.dtype": "float32"})
    source = ModelSource("base", None, config)
    policy = source.load()
    engine = make_engine(policy, 10_000)
    assert family.path == ("general" if policy.why_unsupported else "fused" if engine.fused else "packed")

    prompts = [source.prompter.encode(problem(text))[-30:] for text in ("Why?", "Why not, then?")] + [[5]]
    rollouts = [Rollout(prompt, seed) for prompt in prompts for seed in range(3)]
    # So cold that rollouts share their beginnings, and part later.
    engine.generate(rollouts, Sampling(6, 0.2), pause_at=2)
    engine.generate(rollouts, Sampling(6, 0.2))
    samples = [Sample(r.prompt + r.tokens, [False] * len(r.prompt) + [True] * len(r.tokens), 0.0) for r in rollouts]
    plain = torch.cat([plain_logprobs(policy.network, sample.tokens, sample.mask, 0.2) for sample in samples])
    assert [value for r in rollouts for value in r.logprobs] == pytest.approx(plain.tolist(), abs=2e-3)

    weights = torch.linspace(-1, 1, len(plain), device=DEVICE)
    (plain @ weights).backward()
    theirs = take_gradient(policy)
    for recomputes in (False, True):
        (Scorer(policy, 0.2, 1000, recomputes)(samples) @ weights).backward()
        assert relative_error(take_gradient(policy), theirs) < 1e-3


@each_family
@pytest.mark.parametrize("rank", [0, 2])
def test_an_update_changes_the_language_model_alone_and_what_is_saved_loads(family, rank):
    base, ids = load(save(family, "base")), torch.arange(40, 60, device=DEVICE)[None]
    run = etude.train(
        model="base",
        data=[{"prompt": "Why?"}],
        reward=lambda completion: sum(map(ord, completion)) % 101,
        rollout={"problems": 1, "group": 3, "max_tokens": 3},
        optim={"lr": 0.01, "lora_rank": rank, "dtype": "float32"},
        curriculum="uniform",
        device=DEVICE,
        steps=1,
        out="run",
    )
    saved = PeftModel.from_pretrained(load("base"), run.model).merge_and_unload() if rank else load(run.model)
    before, after = base.state_dict(), saved.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys()
    assert any("attn" in name for name in changed)
    assert not family.vision or all("language_model" in name or "lm_head" in name for name in changed)
    assert Path(run.model, "preprocessor_config.json").exists() == bool(family.vision)

    trained = ModelSource(str(run.model), None, load_config({"device": DEVICE, "optim.dtype": "float32"})).load()
    assert relative_error(trained.network(ids).logits, saved(ids).logits) < 1e-4
    assert relative_error(base(ids).logits, saved(ids).logits) > 1e-3
    assert not any("vis" in name for name in trained.masters)


@each_family
def test_a_tool_call_is_read_and_answered(family):
    prompter = Prompter(tokenizer_of(family))
    calling = CallFormat(prompter, TOOLS)
    prompt, reply = prompter.encode(problem("Why?")), prompter.encode_text(family.calls)
    assert (calling.native, reply[-1] in prompter.turn_ends) == (family.native, True)
    call = Call("add", {"a": 1, "b": "2"})
    assert calling.read(prompt, reply) == ("", [call])
    assert "Sums them." in prompter.tokenizer.decode(prompt)
    answer = prompter.tokenizer.decode(calling.after([call, call], ["first", "second"], reply[-1]))
    assert ("first" in answer, "second" in answer, "Zmark" in answer) == (True, True, False)


@each_family
def test_instructions_tools_and_earlier_calls_reach_the_model(family):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"b": "krona"}'}}
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": "Use metres."},
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "eleven"},
    ]
    text = Prompter(tokenizer_of(family)).render(problem(messages, tools=[ADD]))
    assert [text.count(part) for part in ("Be kind.", "Use metres.", "Sums them.", "krona", "eleven")] == [1] * 5
    assert '\\"' not in text
