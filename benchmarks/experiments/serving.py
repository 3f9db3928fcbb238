"""How fast `etude serve` answers many requests at once, against `transformers serve`."""

import asyncio
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import openai
import psutil
from measuring.options import Options, cached
from measuring.results import Table
from workloads import MODEL

from etude import EtudeError

REQUESTS, TARGET = 32, 3
START_SECONDS = 300
SUBJECTS = ("rivers", "bridges", "railways", "libraries", "markets", "harbours", "gardens", "theatres")
PLACES = ("France", "Japan", "Brazil", "Egypt", "India", "Canada", "Kenya", "Norway", "Peru", "Spain", "Italy", "China")
QUESTIONS = [f"Write a long essay on the history of {what} in {where}." for where, what in product(PLACES, SUBJECTS)]
RULE = "Rule {}: write in full sentences, give dates and names, and explain each term. "


@dataclass(frozen=True)
class Load:
    model: str
    rules: int
    """The sentences of the system prompt, which have about 20 tokens each."""
    new_tokens: int

    @property
    def system(self) -> str:
        return "You are a historian. " + "".join(map(RULE.format, range(1, self.rules + 1)))


TUNED = Load(MODEL, 12, 32)
LOADS = {
    "135M, the tuned size": TUNED,
    "135M, short prompt and long replies": Load(MODEL, 2, 128),
    "360M, long prompt": Load("HuggingFaceTB/SmolLM2-360M-Instruct", 30, 16),
}


def batched(dtype: str, attention: str, batch_tokens: int) -> list[str]:
    """The flags for continuous batching, with small pages, so that they share nearly all of a system prompt."""
    sizes = f"--cb-block-size 16 --cb-num-blocks 1536 --cb-max-batch-tokens {batch_tokens}"
    return f"--continuous-batching --dtype {dtype} --attn-implementation {attention} {sizes}".split()


# On a CPU, attention costs a batch's tokens times all its requests' keys, so small batches may be faster.
SETTINGS = {
    "bf16, sdpa, 256 tokens a batch": batched("bfloat16", "sdpa", 256),
    "bf16, sdpa, 16 tokens a batch": batched("bfloat16", "sdpa", 16),
    "bf16, sdpa, 8 tokens a batch": batched("bfloat16", "sdpa", 8),
    "bf16, sdpa, 4 tokens a batch": batched("bfloat16", "sdpa", 4),
    "bf16, eager, 8 tokens a batch": batched("bfloat16", "eager", 8),
    "fp32, sdpa, 8 tokens a batch": batched("float32", "sdpa", 8),
    "bf16, sdpa, no batching": ["--dtype", "bfloat16"],
}
BEST = "bf16, eager, 8 tokens a batch"


def against_transformers(options: Options) -> Table:
    """32 requests at once, with a common system prompt, through the `openai` client. They are greedy and streamed.

    `etude serve` has its defaults, and `transformers serve` the settings that `serving-tuning` found best. In a "new"
    round the server has not seen the system prompt, and in a "known" one it has, with other questions. The figures are
    the server's processor time, with one thread. The target is 3 times as fast.
    """
    rows, missed = [], []
    for name, load in options.cases(LOADS).items():
        load = replace(load, rules=1, new_tokens=2) if options.tiny else load
        ours = cached(options.out / f"{name}-etude.json", partial(_rounds, _etude(load), load, options))
        command = _transformers(load, SETTINGS[BEST])
        theirs = cached(options.out / f"{name}-transformers.json", partial(_rounds, command, load, options))
        for prompt in ("new", "known"):
            own, other = ours[prompt], theirs[prompt]
            ratio = other["processor"] / own["processor"]
            rows.append(
                {"Load": name, "System prompt": prompt, "Prompt": own["prompt"], "Reply": load.new_tokens}
                | {"Etude, s": own["processor"], "transformers, s": other["processor"], "Times as fast": ratio}
                | {"By the clock": other["clock"] / own["clock"]}
            )
            missed += [f"{name}, {prompt}"] * (ratio < TARGET)
    return Table(rows, {"Prompt": ".0f", "Reply": "d", "Etude, s": ".2f"}, ["By the clock"], missed)


def tuning(options: Options) -> Table:
    """The processor seconds of `transformers serve` on the first load of `serving`, under each of some settings.

    One request has shown it the system prompt beforehand.
    """
    load, rows = replace(TUNED, rules=1, new_tokens=2) if options.tiny else TUNED, []

    def seconds(flags: list[str]) -> float:
        with _running(_transformers(load, flags), options.out / "server.log") as burst:
            burst(replace(load, new_tokens=2), load.system, QUESTIONS[-1:])
            return burst(load, load.system, QUESTIONS[:REQUESTS])["processor"]

    for name, flags in options.cases(SETTINGS).items():
        rows.append({"Settings": name, "Seconds": cached(options.out / f"{name}.json", partial(seconds, flags))})
    return Table(rows)


def _etude(load: Load) -> list[str]:
    return [sys.executable, "-m", "etude", "serve", load.model, "device=cpu"]


def _transformers(load: Load, flags: list[str]) -> list[str]:
    return [str(Path(sys.executable).with_name("transformers")), "serve", load.model, "--device", "cpu", *flags]


def _rounds(command: list[str], load: Load, options: Options) -> dict[str, dict[str, float]]:
    """What a server takes with a new system prompt, and then with the same one and other questions."""
    with _running(command, options.out / "server.log") as burst:
        burst(replace(load, new_tokens=2), "Be brief.", QUESTIONS[-2:])  # To warm up.
        new = burst(load, load.system, QUESTIONS[:REQUESTS])
        return {"new": new, "known": burst(load, load.system, QUESTIONS[REQUESTS : 2 * REQUESTS])}


async def _burst(server: psutil.Process, url: str, load: Load, system: str, questions: list[str]) -> dict[str, float]:
    async def ask(question: str) -> openai.types.CompletionUsage:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        options = {"max_tokens": load.new_tokens, "temperature": 0, "stream_options": {"include_usage": True}}
        stream = await client.chat.completions.create(model=load.model, messages=messages, stream=True, **options)
        return [chunk.usage async for chunk in stream if chunk.usage][-1]

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=3600) as client:
        used, started = _processor_seconds(server), time.perf_counter()
        usages = await asyncio.gather(*map(ask, questions))
        seconds = {"processor": _processor_seconds(server) - used, "clock": time.perf_counter() - started}
    if (lengths := {usage.completion_tokens for usage in usages}) != {load.new_tokens}:
        raise EtudeError(f"Replies had {sorted(lengths)} tokens, so the two servers' work would differ.")
    return seconds | {"prompt": statistics.fmean(usage.prompt_tokens for usage in usages)}


def _processor_seconds(server: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (server, *server.children(recursive=True)))


@contextmanager
def _running(command: list[str], log: Path) -> Iterator[Callable[..., dict[str, float]]]:
    """Start a server on a free port, and give a function that times a burst of requests to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {name: value for name, value in os.environ.items() if name != "ETUDE_API_KEY"}
    with log.open("w") as file:
        words = [*command, "--host", "127.0.0.1", "--port", str(port)]
        server = psutil.Popen(words, stdout=file, stderr=file, env=variables)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _listens(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise EtudeError(f"The server did not start. See {log}.")
            time.sleep(0.2)
        yield lambda *asked: asyncio.run(_burst(server, f"http://127.0.0.1:{port}/v1", *asked))
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                process.kill()
        server.wait()


def _listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
