"""The paths for CUDA and MPS, on a stand-in device."""

import copy
import gc
import random

import pytest
import torch
import vision_models
from families import FAMILIES, load, save
from small_runs import ROWS, save_model
from stand_in import H100, MAC, T4, is_on_device, stand_in
from test_engine import assert_agree
from test_rotary import FORMS, SWITCH
from tiny_models import DEVICE, make_model, random_tokens
from transformers import AutoModelForCausalLM

import etude
from etude.config import load_config
from etude.engines import make_engine
from etude.engines.paged import graphs
from etude.engines.paged.hybrid import RecurrentStates
from etude.engines.paged.layouts import Decode
from etude.models import hardware
from etude.models.hardware import capacity
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.types import Rollout, Sampling

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the other tests run on the real device")
SAMPLING = Sampling(9, top_p=0.95)


def on_device(model, dtype, kind="cuda"):
    """The policy, and a copy that stays on the CPU."""
    return Policy(copy.deepcopy(model).to(kind), dtype, frozenset([3])), Policy(model, torch.float32, frozenset())


def rollouts_of(opening=3):
    rng = random.Random(0)
    common = random_tokens(rng, opening, opening)
    prompts = [common + random_tokens(rng, 1, 5) for _ in range(2)]
    return [Rollout(prompt, seed, keeps_history=True) for prompt in prompts for seed in range(3)]


@pytest.mark.parametrize(
    ("card", "name", "changes"),
    [
        (H100, "qwen3", {"lora": []}),
        (H100, "gemma3_text", {}),
        (H100, "qwen3_5_text", {}),
        (T4, "phi", {}),
        (T4, "phi3", FORMS["longrope"] | {"original_max_position_embeddings": SWITCH}),
        (MAC, "mistral", {}),
    ],
)
def test_graphs_outlive_the_cache_and_give_the_models_own_logprobs(card, name, changes):
    dtype, tolerance = (torch.bfloat16, 0.2) if card is H100 else (torch.float32, 2e-4)
    model, rollouts = make_model(name, **copy.deepcopy(changes)), rollouts_of()
    with stand_in(card) as device:
        policy, plain = on_device(model, dtype, card[0])
        engine = make_engine(policy, 10_000)
        engine.generate(rollouts, SAMPLING, pause_at=2)
        engine.generate(rollouts, SAMPLING)
        engine.release()
        later = [Rollout([*r.prompt, *r.tokens, 9], r.seed, history=r.history) for r in rollouts]
        engine.generate(later, Sampling(3))
    # A step is cut twice in a recurrent layer, and without the kernel at each attention.
    pieces = 0 if card is MAC else 3 if card is T4 or name == "qwen3_5_text" else 1
    assert (device.counts["replays"], device.counts["captures"]) == (pieces * device.counts["steps"], pieces)
    assert_agree(plain, rollouts + later, 1, tolerance)


@pytest.mark.parametrize("name", ["Qwen3-VL", "Qwen3.5", "Gemma 3", "Mistral 3", "Phi-4"])
def test_whole_checkpoints_get_graphs(name):
    model, rollouts = load(save(FAMILIES[name], "base")), rollouts_of()
    with stand_in(T4) as device:
        policy, plain = on_device(model, torch.float32)
        make_engine(policy, 10_000).generate(rollouts, Sampling(4))
    assert device.counts["replays"] > 0
    assert_agree(plain, rollouts, 1, 1e-3)


def test_four_bit_weights_get_graphs():
    pytest.importorskip("bitsandbytes")
    config = load_config({"model": save_model(), "optim.lora_rank": 2, "optim.quantize": "nf4", "device": "cpu"})
    policy, rollouts = ModelSource(config.model, None, config).load(), [Rollout([5, 6], seed) for seed in range(3)]
    # bitsandbytes would look for CUDA's own library, so the model stays on the CPU, and only the graphs stand in.
    with stand_in(T4) as device:
        engine = make_engine(policy, 1000)
        engine.scheduler.backend._captures = graphs.can_capture(policy.network)
        engine.generate(rollouts, Sampling(4))
    assert device.counts["replays"] > 0
    assert_agree(policy, rollouts, 1, 0.05)


def test_eight_bit_weights_get_no_graphs():
    layers, model = pytest.importorskip("bitsandbytes.nn"), make_model()
    assert graphs.can_capture(model)
    model.model.layers[0].mlp.up_proj = layers.Linear8bitLt(8, 8, threshold=6.0)
    assert not graphs.can_capture(model)


def test_paged_attention_reads_shared_pages_and_the_host_looks_once_a_burst():
    rollouts = rollouts_of(opening=250)
    with stand_in(H100) as device:
        policy, plain = on_device(make_model(max_position_embeddings=512), torch.bfloat16)
        engine, policy.stop_ids = make_engine(policy, 10_000), frozenset()
        device.syncs.clear()
        engine.generate(rollouts[:3], SAMPLING, pause_at=9)
        engine.generate(rollouts, Sampling(25))
    assert engine.scheduler.backend.used <= 256 + 6 * 64  # The opening once, and two pages a rollout.
    assert device.syncs.total() < device.counts["steps"]
    assert_agree(plain, rollouts, 1, 0.2)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda layout: layout.tokens.tolist(), "tolist in a decoding step"),
        (lambda layout: layout.tokens + torch.ones(1), "mixes devices"),
        (None, "a graph is captured again"),
    ],
)
def test_the_stand_in_finds_planted_faults(fault, message, monkeypatch):
    attend, call = Decode.attend, graphs.DecodeGraphs.__call__
    if fault:
        monkeypatch.setattr(Decode, "attend", lambda self, *given: (fault(self), attend(self, *given))[1])
    else:
        monkeypatch.setattr(graphs.DecodeGraphs, "__call__", lambda self, step: self._steps.clear() or call(self, step))
    with pytest.raises(AssertionError, match=message), stand_in(T4):
        make_engine(on_device(make_model(), torch.float32)[0], 1000).generate([Rollout([5], 0)], Sampling(3))


def test_kept_blocks_go_back_to_the_card_before_the_cache_a_capture_and_the_update():
    with stand_in(T4) as device:
        engine = make_engine(on_device(make_model(), torch.float32)[0], 10_000)
        hardware.torch.cuda.mem_get_info = lambda _: (0, 1 << 30)
        hardware.torch.cuda.memory_reserved = lambda _: 1 << 29
        for seed in range(2):
            engine.generate([Rollout([5], seed)], Sampling(3))
        assert device.counts["emptied"] == 2
        assert engine.scheduler.backend.capacity == 3 * engine.scheduler.backend.page  # The least that serves.
        engine.release()
        assert device.counts["emptied"] == 3
    assert gc.isenabled()


def test_a_hybrids_short_prompts_do_not_hold_every_rows_state_twice(monkeypatch):
    put, held = RecurrentStates.put, []
    monkeypatch.setattr("etude.engines.paged.backend.MAX_ROWS", 16)
    monkeypatch.setattr(
        RecurrentStates,
        "put",
        lambda self, states, *rest: (held.extend(map(len, states.values())), put(self, states, *rest)),
    )
    rollouts = [Rollout([5 + seed, 6], seed) for seed in range(6)]
    with stand_in(MAC):
        policy, plain = on_device(make_model("qwen3_5_text"), torch.float32, "mps")
        make_engine(policy, 10_000).generate(rollouts, Sampling(2))
    assert max(held) == 2
    assert_agree(plain, rollouts, 1, 2e-4)


def test_a_mac_is_planned_within_what_its_gpu_may_have():
    with stand_in(("mps", None, 1)):
        assert capacity(torch.device("mps")) == 1 << 30


@pytest.mark.parametrize("fault", ["Failed to find C compiler", "its result is wrong"])
def test_a_kernel_that_does_not_work_gives_way_to_gathering(fault, monkeypatch):
    def attend(query, *_):
        if "compiler" in fault:
            raise RuntimeError(fault)
        return query

    monkeypatch.setattr("stand_in.paged_attention", attend)
    with stand_in(H100), pytest.warns(UserWarning, match=f"Sampling will be slower.*{fault}"):  # noqa: PT031
        policy, plain = on_device(make_model(), torch.bfloat16)
        make_engine(policy, 1000).generate(rollouts := rollouts_of(), Sampling(3))
    assert_agree(plain, rollouts, 1, 0.2)


@pytest.mark.parametrize(
    ("card", "settings"),
    [
        (H100, {"optim.lora_rank": 2, "objective.kl": 0.1, "allocation": {"use": "two-level", "prefix": 1}}),
        (MAC, {"data.eval": ROWS[:1]}),
    ],
)
def test_a_whole_run_from_bf16_weights(card, settings):
    (model := AutoModelForCausalLM.from_pretrained(base := save_model(), dtype=torch.bfloat16)).save_pretrained(base)
    # transformers would load straight onto CUDA, in threads that the stand-in does not reach.
    usual = {
        "model": base if card is MAC else model,
        "tokenizer": base,
        "data": ROWS,
        "steps": 2,
        "rollout": {"problems": 2, "group": 4, "max_tokens": 4},
    }
    with stand_in(card) as device:
        run = etude.train(**usual, **settings, reward=lambda completion: len(set(completion)))
    assert not [
        held for held in gc.get_objects() if type(held) is Policy and is_on_device(next(held.model.parameters()))
    ]
    assert device.counts["steps"] > 0
    assert all(row["sampler_gap"] < 0.05 and row["grad_norm"] > 0 for row in run.metrics if row["step"])


@pytest.mark.parametrize(
    ("card", "family", "freezes"),
    [(H100, "SmolVLM", True), (H100, "Qwen3-VL", False), (H100, "Gemma 3", True), (T4, "Qwen2.5-VL", True)],
)
def test_a_run_on_images_keeps_to_the_device(card, family, freezes):
    rows = [{"prompt": "?", "image": vision_models.picture(n, (8 * n, 16)) if n else None} for n in range(3)]
    model, optim = vision_models.load(vision_models.save(family, "base")), {"freeze_vision": freezes, "lr": 1e-3}
    settings = {"rollout": {"problems": 3, "group": 4, "max_tokens": 4, "distinct": False}, "steps": 2, "out": "run"}
    with stand_in(card) as device:
        run = etude.train(
            model=model,
            data=rows,
            reward=lambda completion, **_: sum(map(ord, completion)) % 7,
            optim=optim,
            **settings,
        )
    assert device.counts["replays"]
    assert all(row["grad_norm"] > 0 and row["sampler_gap"] < 0.05 for row in run.metrics)
