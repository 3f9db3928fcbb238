"""Random checkpoints in real models' shapes, for measurements that need no download."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
SIZES += ["num_attention_heads", "num_key_value_heads", "head_dim"]
SHAPES = {
    "SmolLM2-135M": ("llama", 49_152, 576, 1536, 30, 9, 3, 64),
    "SmolLM2-360M": ("llama", 49_152, 960, 2560, 32, 15, 5, 64),
    "SmolLM2-1.7B": ("llama", 49_152, 2048, 8192, 24, 32, 32, 64),
    "Gemma-3-270M": ("gemma3_text", 262_144, 640, 2048, 18, 4, 1, 256),
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128),
    "Qwen3.5-0.8B": ("qwen3_5_text", 248_320, 1024, 3584, 24, 8, 2, 256),
    "Qwen2.5-1.5B": ("qwen2", 151_936, 1536, 8960, 28, 12, 2, 128),
    "tiny": ("qwen2", 64, 64, 64, 1, 2, 1, 32),
}


def config_of(shape: str):
    kind, *sizes = SHAPES[shape]
    hybrid = {"linear_num_value_heads": 16} if kind == "qwen3_5_text" else {}
    common = {"tie_word_embeddings": True, "max_position_embeddings": 8192}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **hybrid, **common, **tokens)


def random_model(shape: str, dtype=torch.float32):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config_of(shape), dtype=dtype)


def save_checkpoint(shape: str, folder: str) -> None:
    """Its tokenizer reads each token's number as a word."""
    random_model(shape, torch.bfloat16).save_pretrained(folder)
    words = ["<pad>", "<end>", *map(str, range(2, SHAPES[shape][1]))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


def random_rows(shape: str, count: int, tokens: int) -> list[dict]:
    """The words are single digits, since transformers gives Qwen's shapes a tokenizer that cuts numbers into those."""
    rng, words = random.Random(0), range(2, 10)
    texts = (" ".join(map(str, rng.choices(words, k=tokens))) for _ in range(count))
    return [{"prompt": [{"role": "user", "content": text}], "flat": False} for text in texts]


def apart(function, *arguments):
    """Call it in a new process, so that it has the memory and the allocator to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
