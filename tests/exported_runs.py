"""A short run of a tiny chat model that both transformers and llama.cpp read, for the tests of exports."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import etude

TEMPLATE = (
    "{{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
# Each part would end or break a careless Jinja string, Go action, Modelfile or Markdown block.
SYSTEM = 'Say "{{ 7*7 }}" %} \\n\'é\n"""\nSYSTEM x```'
ROWS = [{"prompt": f"{letter}?", "answer": letter.upper() * 2} for letter in "abcdefgh"]


def chat_tokenizer(template=TEMPLATE):
    """A tokenizer in the manner of SentencePiece's. llama.cpp knows others only by a fixed list of digests."""
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    vocabulary = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    core = Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, [], unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(special)
    options = {"add_bos_token": False, "add_prefix_space": False, "chat_template": template}
    options["extra_special_tokens"] = special[3:]
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", **options)


def save_chat_model(folder="base"):
    tokenizer = chat_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=512, **sizes))
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "README.md").write_text("---\nlicense: mit\n---\n")
    return str(Path(folder).absolute())


def train(folder, **changes):
    """Teach the model `ROWS` by imitation, under `SYSTEM`, from files in the folder."""
    (data := Path(folder, "letters.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = {"model": save_chat_model(Path(folder, "base")), "data.train": data, "data.eval": data}
    settings |= {"data.system": SYSTEM, "data.chat_args": {"mood": "!"}, "reward": "exact", "rollout.max_tokens": 4}
    settings |= {
        "steps": 80,
        "imitation.lr": 5e-3,
        "eval.every": 0,
        "checkpoint.every": 0,
        "optim.dtype": "float32",
    }
    return etude.train(**settings | changes, out=Path(folder, "run"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that has learned `ROWS`. No test may change it."""
    return train(tmp_path_factory.mktemp("private-place"))
