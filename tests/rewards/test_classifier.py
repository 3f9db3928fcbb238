import pytest
import torch
from tiny_models import ARCHITECTURES, COMMON, SMALL, watch_tokens
from transformers import AutoConfig, AutoModelForSequenceClassification

from etude.models.tiny import tiny_tokenizer
from etude.rewards import classifier
from etude.rewards.classifier import Classifier

PROMPT = "12345+67890*13579-24680?"
# With twins, a text that is the start of another, and ones that hold the pad token.
TEXTS = [PROMPT + reply for reply in ("1", "98765432", "98765432", "987", "55<end>", "5<end>5", "4" * 30)] + [
    "7?",
    "8?",
]


def make_classifier(name, pad=0, **changes):
    torch.manual_seed(0)
    settings = ARCHITECTURES[name][0] if name in ARCHITECTURES else SMALL | {"intermediate_size": 48}
    config = AutoConfig.for_model(name, **COMMON | settings | {"num_labels": 1, "pad_token_id": pad} | changes)
    return AutoModelForSequenceClassification.from_config(config).eval()


def alone(model):
    with torch.no_grad():
        return [model(**tiny_tokenizer()(text, return_tensors="pt")).logits.item() for text in TEXTS]


@pytest.mark.parametrize("batch_tokens", [40, 4096])
@pytest.mark.parametrize(
    ("name", "changes", "shares"),
    [
        ("llama", {}, True),
        ("llama", {"pad": None}, True),
        ("mistral", {}, True),
        ("qwen3", {}, True),
        ("llama", {"is_causal": False}, False),
        ("gemma2", {}, False),
        ("gpt2", {"pad": None}, False),
        ("bert", {}, False),
    ],
)
def test_each_score_is_the_models_own_on_that_text_alone(name, changes, shares, batch_tokens, monkeypatch):
    monkeypatch.setattr(classifier, "BATCH_TOKENS", batch_tokens)
    model, seen = make_classifier(name, **changes), []
    score, expected = Classifier(name, model, tiny_tokenizer()), alone(model)
    scores, cut = score(TEXTS, special_tokens=False)
    assert (scores, cut) == (pytest.approx(expected, abs=1e-4), 0)
    assert scores[1] == scores[2]
    watch_tokens(monkeypatch, seen.append)
    score(TEXTS, special_tokens=False)
    assert (sum(seen) < 6 * len(PROMPT)) == shares


def test_a_hook_on_the_classifier_still_runs():
    model = make_classifier("llama")
    usual = alone(model)
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits + 1))
    scores, _ = Classifier("hooked", model, tiny_tokenizer())(TEXTS, special_tokens=False)
    assert scores == pytest.approx([score + 1 for score in usual], abs=1e-4)
