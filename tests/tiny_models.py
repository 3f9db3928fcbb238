"""Random models of real architectures, and the plain `transformers` results that ours must equal."""

import os
import platform
import random
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from etude.algorithms.objectives import OBJECTIVES
from etude.learner.correction import Regularisers
from etude.learner.learner import Learner
from etude.learner.optimizer import Optimizer
from etude.learner.schedule import Schedule
from etude.learner.scoring import Scorer
from etude.models.adapters import add_lora
from etude.models.policy import Policy
from etude.types import Sample

DEVICE = os.environ.get("ETUDE_TEST_DEVICE", "cpu")
needs_gcc = pytest.mark.skipif(
    DEVICE != "cpu" or platform.machine() != "x86_64" or not shutil.which("gcc"), reason="needs gcc on an x86-64 CPU"
)
VOCABULARY = 40
COMMON = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
LLAMA = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 128}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
ARCHITECTURES = {
    # name: (settings, the path that it should take)
    "llama": (LLAMA | {"tie_word_embeddings": True}, "fused"),
    "mistral": (LLAMA | {"sliding_window": 5}, "fused"),
    "qwen2": (LLAMA | MIXED | {"use_sliding_window": True}, "fused"),
    "qwen3": (LLAMA | {"head_dim": 16}, "fused"),
    "gpt2": (SMALL | {"n_positions": 128}, "packed"),
    "opt": (SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}, "packed"),
    "gpt_neox": (SMALL | {"intermediate_size": 48}, "packed"),
    "phi": (LLAMA, "packed"),
    "phi3": (LLAMA | {"sliding_window": 5}, "packed"),
    "gemma3_text": (LLAMA | MIXED | {"head_dim": 16}, "fused"),
    "qwen3_5_text": (LLAMA | HYBRID, "packed"),
    "mixtral": (LLAMA | {"num_local_experts": 3}, "packed"),
    "gemma2": (LLAMA | MIXED | {"head_dim": 8, "attn_implementation": "eager"}, "general"),
    "granite": (LLAMA | {"logits_scaling": 2.0}, "general"),
    "bloom": (SMALL, "general"),
    "roberta": (SMALL | {"intermediate_size": 48, "is_decoder": True, "pad_token_id": 39}, "general"),
    "mamba": ({"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.2}, "general"),
    "lfm2": (LLAMA | {"layer_types": ["conv", "full_attention"]}, "general"),
}


def make_model(name="llama", lora=None, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **COMMON | ARCHITECTURES[name][0] | changes))
    if lora is not None:
        model = add_lora(model, 4, None, lora, seed=0)
    with torch.no_grad():
        # Biases and adapters start at zero and norms at one, which would hide a mistake in using them.
        for key, weight in model.named_parameters():
            if weight.ndim == 1 or "lora_B" in key:
                weight.add_(0.1 * torch.randn_like(weight))
    return model.to(DEVICE).eval()


def make_policy(name="llama", lora=None, stop_ids=(), dtype=torch.float32, context=None):
    return Policy(make_model(name, lora), dtype, frozenset(stop_ids), context)


def make_learner(policy, objective=None, lr=1e-2, temperature=1.0, batch_tokens=1000, kl=0.0, **options):
    options["regularisers"] = Regularisers(kl)
    scorer = Scorer(policy, temperature, batch_tokens)
    objective = objective or OBJECTIVES["rloo"]()
    return Learner(policy, objective, scorer, Optimizer(policy), Schedule(lr, 10), max_tokens=12, **options)


def plain_logprobs(model, tokens, mask, temperature=1.0):
    """One sequence, alone, through the model's own forward pass."""
    ids = torch.tensor(tokens, device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0][torch.tensor(mask[1:], device=model.device)]


def watch_tokens(monkeypatch, seen):
    """Call `seen` with the number of tokens in each pass. A hook would take the model off its fast path."""
    embed = torch.nn.functional.embedding

    def watched(tokens, weight, *options):
        if len(weight) == VOCABULARY:
            seen(tokens.numel())
        return embed(tokens, weight, *options)

    monkeypatch.setattr(torch.nn.functional, "embedding", watched)


def random_tokens(rng, low, high):
    return [rng.randrange(VOCABULARY) for _ in range(rng.randint(low, high))]


def make_samples(seed=0):
    """Groups with a common opening, a one-token prompt, twins, a one-token reply and a masked middle."""
    rng = random.Random(seed)
    opening = random_tokens(rng, 4, 4)
    samples = []
    for prompt in (opening + random_tokens(rng, 6, 9), opening + random_tokens(rng, 1, 3), [7]):
        twin = random_tokens(rng, 7, 9)
        for reply in (twin, twin, twin[:3] + random_tokens(rng, 2, 6), random_tokens(rng, 1, 1)):
            samples.append(Sample(prompt + reply, [False] * len(prompt) + [True] * len(reply), rng.uniform(-1, 1)))
    samples[0].mask[-4:-2] = [False, False]
    for sample in samples:
        sample.logprobs = [-rng.uniform(2, 5) for _ in range(sum(sample.mask))]
    return samples


def take_gradient(policy):
    flat = torch.cat([(torch.zeros_like(m) if m.grad is None else m.grad).flatten() for m in policy.masters.values()])
    for master in policy.masters.values():
        master.grad = None
    return flat


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()
