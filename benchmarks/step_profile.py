"""Where a step's time goes on one core, and what sampling in lower precision would save.

python benchmarks/step_profile.py parts RECIPE [key=value ...]
python benchmarks/step_profile.py precision
"""

import argparse
import copy
import tempfile
import time
import timeit
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude
from etude.config.sources import parse_overrides
from etude.engines.kernels import project
from etude.engines.local import LocalEngine
from etude.learner.optimizer import Optimizer
from etude.learner.scoring import Scorer
from etude.runs.tables import text_table
from etude.training.loop import Trainer

PARTS = {
    "Sampling": (LocalEngine, "generate"),
    "Forward": (Scorer, "__call__"),
    "Backward": (Optimizer, "backward"),
    "Adam": (Optimizer, "step"),
}
# These touch the optimiser's memory for the first time.
WARMUP_STEPS = 3
PROMPT = "Ana has 12 pens and buys 5 more. How many pens does she have? Let us think step by step."


def parts(options: argparse.Namespace) -> list[dict[str, str]]:
    seconds: Counter[str] = Counter()

    def timed(name: str, method):
        def call(self, *arguments, **options):
            if name == "Step" and self._state.tally.step == WARMUP_STEPS:
                seconds.clear()
            started = time.perf_counter()
            result = method(self, *arguments, **options)
            seconds[name] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as stack:
        for name, (owner, method) in (PARTS | {"Step": (Trainer, "_step")}).items():
            stack.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        settings = {"data.eval": None, "curriculum.use": None, "device": "cpu"} | parse_overrides(options.settings)
        out = stack.enter_context(tempfile.TemporaryDirectory())
        rows = etude.train(options.recipe, out=out, **settings).metrics[WARMUP_STEPS:]
    whole = seconds.pop("Step")
    seconds["Methods"] = sum(row["curriculum/seconds"] + row.get("allocation/seconds", 0) for row in rows)
    seconds["The rest"] = whole - seconds.total()
    return [{"Step, s": f"{whole / len(rows):.2f}"} | {name: f"{own / whole:.0%}" for name, own in seconds.items()}]


@torch.no_grad()
def precision(options: argparse.Namespace) -> list[dict[str, str]]:
    """One pass's products with the model's weights, making the copy that each update would outdate, and its error."""
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    layers = nn.ModuleList(layer for layer in model.base_model.modules() if isinstance(layer, nn.Linear))
    copies = {
        "fp32": lambda: [lambda rows, layer=layer: project(rows, layer.weight, layer.bias) for layer in layers],
        "bf16": lambda: copy.deepcopy(layers).bfloat16(),
        "int8": lambda: torch.ao.quantization.quantize_dynamic(layers, {nn.Linear}),
    }

    def best(work) -> str:
        return f"{1000 * min(timeit.repeat(work, number=1, repeat=3)):.0f}"

    def a_pass(products, rows: int, dtype: torch.dtype) -> str:
        inputs = [torch.randn(rows, layer.in_features, dtype=dtype) for layer in layers]
        return best(lambda: [product(own) for product, own in zip(products, inputs, strict=True)])

    tokens = AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt").input_ids
    tokens = model.generate(tokens, do_sample=True, top_k=0, min_new_tokens=64, max_new_tokens=64)

    def logprobs(network) -> torch.Tensor:
        """A token at a time, as a sampler would scale its activations."""
        cache, found = None, []
        for place in range(tokens.shape[1] - 1):
            output = network(tokens[:, place, None], past_key_values=cache)
            cache = output.past_key_values
            found.append(output.logits[0, 0].float().log_softmax(-1)[tokens[0, place + 1]])
        return torch.stack(found[-64:])

    in_int8 = copy.deepcopy(model)
    torch.ao.quantization.quantize_dynamic(in_int8.base_model, {nn.Linear}, inplace=True)
    sampled = {"fp32": logprobs(model), "bf16": logprobs(copy.deepcopy(model).bfloat16()), "int8": logprobs(in_int8)}
    table = []
    for name, make in copies.items():
        products, dtype = make(), torch.bfloat16 if name == "bf16" else torch.float32
        passes = {f"{rows} rows, ms": a_pass(products, rows, dtype) for rows in (16, 128)}
        error = f"{(sampled[name] - sampled['fp32']).abs().mean():.2f}"
        table.append({"Weights": name} | passes | {"The copy, ms": best(make), "A log-probability's error": error})
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("parts")
    command.add_argument("recipe")
    command.add_argument("settings", nargs="*")
    command.set_defaults(run=parts)
    command = commands.add_parser("precision")
    command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.set_defaults(run=precision)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(text_table(options.run(options)))
