"""Tokens a second against llama.cpp's batched decoding, with SmolLM2-135M in fp32 on the same threads.

    python benchmarks/llama_cpp_speed.py PATH/llama-batched-bench

Every row has a prompt of its own, so that Etude's tree saves nothing. Etude also draws its tokens, which llama.cpp's
benchmark does not. llama.cpp has the best of four settings for each figure. Exits with 1 if Etude is behind.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM
from workloads import MODEL

from etude.engines import make_engine
from etude.models.hardware import keep_freed_memory
from etude.models.policy import Policy
from etude.types import Rollout, Sampling

ROWS, PROMPT, NEW = (8, 16, 64), 64, 64
SETTINGS = [["-fa", flash, "-ctk", kind, "-ctv", kind] for flash in ("on", "off") for kind in ("f32", "f16")]


def write_gguf(model, path: Path) -> None:
    """For timing only: it has no tokenizer, and queries and keys keep transformers' order."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def theirs(program: str, file: Path, rows: int) -> tuple[float, float]:
    """Tokens a second, of prompts and of replies."""
    threads, runs = str(torch.get_num_threads()), []
    sizes = ["-npp", str(PROMPT), "-ntg", str(NEW), "-npl", str(rows), "-c", str(rows * 256), "-t", threads]
    for settings in SETTINGS:
        command = [program, "-m", file, *sizes, "-tb", threads, *settings, "--output-format", "jsonl"]
        done = subprocess.run(command, capture_output=True, text=True)
        if not (lines := [line for line in (done.stdout + done.stderr).splitlines() if line.startswith('{"')]):
            sys.exit(f"{program} failed:\n{done.stderr[-2000:]}")
        runs.append(json.loads(lines[-1]))
    return max(run["speed_pp"] for run in runs), max(run["speed_tg"] for run in runs)


def ours(engine, rows: int, vocabulary: int) -> tuple[float, float]:
    rng, rates = random.Random(0), []
    rollouts = [Rollout([rng.randrange(vocabulary) for _ in range(PROMPT)], seed) for seed in range(rows)]
    engine.sync(0)
    for pause_at, tokens in ((1, PROMPT), (None, NEW)):
        started = time.perf_counter()
        engine.generate(rollouts, Sampling(NEW + 1), pause_at)
        rates.append(rows * tokens / (time.perf_counter() - started))
    return rates[0], rates[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    program = parser.parse_args().program
    keep_freed_memory(True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    engine, speeds = make_engine(Policy(model, torch.float32, frozenset()), 16_384), []
    ours(engine, 1, model.config.vocab_size)
    print("| Rows | Prompts: llama.cpp | Etude | Speed | Replies: llama.cpp | Etude | Speed |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, file := Path(folder, "model.gguf"))
        for rows in ROWS:
            pairs = list(zip(theirs(program, file, rows), ours(engine, rows, model.config.vocab_size), strict=True))
            print(f"| {rows} |", *(f"{old:.0f} | {new:.0f} | {new / old:.2f}× |" for old, new in pairs), flush=True)
            speeds += [new / old for old, new in pairs]
    sys.exit(min(speeds) < 1)


if __name__ == "__main__":
    main()
