"""Steps of `etude.train` on a workload, with TRL's problems and objective."""

import time
from itertools import pairwise
from unittest.mock import patch

import torch
from workloads import GROUP, LEARNING_RATE, Workload, reward

import etude
from etude.algorithms.curricula.uniform import Uniform
from etude.engines import kernels
from etude.engines.compiled import can_compile


def run(model, tokenizer, workload: Workload, rows, problems, steps, dtype, out, settings) -> dict:
    position = iter(range(len(rows)))
    # TRL is told to take the rows in order and never to stop early. Etude has no setting for either.
    with (
        patch.object(Uniform, "draw", lambda self, count: [self._bank[next(position)] for _ in range(count)]),
        patch("etude.models.loading.stop_ids", return_value=frozenset()),
        patch("etude.training.loop.Trainer._save"),
        patch("etude.runs.folder.RunFolder.write_model"),
    ):
        metrics = etude.train(
            model=model,
            tokenizer=tokenizer,
            data=rows,
            reward=reward,
            curriculum="uniform",
            objective="dapo",  # TRL's default.
            rollout={"problems": problems, "group": GROUP, "max_tokens": workload.new_tokens},
            optim={"lr": LEARNING_RATE, "lora_rank": workload.lora_rank, "dtype": dtype} | settings,
            steps=steps,
            out=out,
        ).metrics
    assert metrics[-1]["tokens"] == steps * problems * GROUP * workload.new_tokens
    assert all(row["informative"] == (0.5 if workload.half_flat else 1) for row in metrics)

    batches, dtype = [rows[step * problems :][:problems] for step in range(1, steps)], getattr(torch, dtype)
    needed = [needed_flops(model, tokenizer, batch, workload, dtype) for batch in batches]
    rate = product_rate(model.device, dtype)
    shares = {
        part: sum(flops[part] for flops in needed) / sum(row[f"{part}_seconds"] for row in metrics[1:]) / rate
        for part in ("sample", "update")
    }
    seconds = [end - start for start, end in pairwise([0, *(row["seconds"] for row in metrics)])]
    return {"seconds": seconds, "rate": rate, "shares": shares}


def needed_flops(model, tokenizer, rows, workload: Workload, dtype) -> dict[str, float]:
    """Products with the model's weights, if each prompt runs once. Attention and adapters are not counted."""
    head = model.get_output_embeddings().weight.numel()
    body = sum(
        w.numel() for name, w in model.named_parameters() if w.ndim == 2 and ".layers." in name and "lora_" not in name
    )

    def forward(row) -> int:
        prompt = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False))
        return 2 * (body * (prompt + GROUP * (workload.new_tokens - 1)) + head * GROUP * workload.new_tokens)

    # Frozen weights need no gradient, and a compiled model's forward pass is the sampler's.
    passes = (2 if workload.lora_rank else 3) - can_compile(model, model.device, dtype)
    return {"sample": sum(map(forward, rows)), "update": passes * sum(forward(row) for row in rows if not row["flat"])}


def product_rate(device, dtype) -> float:
    """The machine's best FLOP/s on a large square product."""
    size = 2048 if device.type == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    has_kernels = device.type == "cpu" and dtype == torch.float32 and kernels.library()
    best = float("inf")
    for _ in range(20):
        started = time.perf_counter()
        (kernels.matmul if has_kernels else torch.mm)(left, right)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best
