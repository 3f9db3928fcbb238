"""The processor time of each kind of job, as a ratio to a plain way of doing the same work."""

import ctypes
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from measuring.options import Options
from measuring.results import Table
from measuring.timing import StepClock, ratio, timed
from peft import PeftModel
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from workloads import coin

import etude
from etude.config import load_config
from etude.data import load_problems
from etude.rewards.code import read_program
from etude.rewards.grader import Grader
from etude.rewards.types import Attempt
from etude.teams import Environment, Outcome
from etude.trl import GRPOConfig, GRPOTrainer
from etude.utils.console import hushed

GROUP, MAX_TOKENS, STEPS, PLAIN_BATCH = 8, 64, 4, 64
PR_SET_CHILD_SUBREAPER = 36
IMPORTS = "import torch; from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM"
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocabulary: int
    problems: int
    """In a step."""
    held_out: int
    repeats: int


# The large one has four of SmolLM2-135M's layers, and an output layer that is as large a share of it.
SIZES = {"Small": Size(64, 2, 1024, 8, 256, 3), "Large": Size(576, 4, 6144, 2, 64, 1)}
TINY = Size(64, 1, 1024, 2, 8, 1)


def time_ratio(ours: Callable[[], object], plain: Callable[[], object], repeats: int = 3) -> float:
    return ratio(partial(timed, ours), partial(timed, plain), repeats)


def python(*words: str) -> None:
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Review(Environment):
    """One role answers, and the other is shown the question with that answer."""

    roles = ("writer", "reviewer")

    def start(self, problem):
        return problem.messages[-1]["content"]

    def prompt(self, state, role):
        return [{"role": "user", "content": state}]

    def step(self, state, role, reply):
        return Outcome(f"{state}\n{reply}", team=len(reply) % 2, done=role == "reviewer")


def per_token(clock: StepClock) -> float:
    """A step's median processor seconds for each generated token."""
    steps = clock.steps()
    return statistics.median(
        seconds / tokens for seconds, tokens in zip(steps["processor_seconds"], steps["tokens"], strict=True)
    )


class Bench:
    """A random model with its tokenizer and a reward model, in the working folder, and the jobs on them."""

    def __init__(self, size: Size, rows: list[dict]) -> None:
        self.size, self.rows = size, rows
        self.held_out = [{"prompt": row["prompt"]} for row in rows[-size.held_out :]]
        core = ByteLevelBPETokenizer()
        texts = (row["prompt"][0]["content"] + row["working"] for row in rows)
        core.train_from_iterator(texts, size.vocabulary, show_progress=False, special_tokens=["<|end|>", "<|pad|>"])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core._tokenizer, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
        )
        # One token in 50 ends a reply, so that lengths are uneven, and one in 100 is a whole call of a tool.
        ends = [f"<|end {n}|>" for n in range(size.vocabulary // 50)]
        calls = ({"name": "add", "arguments": {"a": n, "b": 1}} for n in range(size.vocabulary // 100))
        self.tokenizer.add_tokens(ends, special_tokens=True)
        self.tokenizer.add_tokens([f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls])
        heads = max(3, size.width // 64) if size.width % 3 == 0 else 2
        config = LlamaConfig(
            vocab_size=len(self.tokenizer),
            hidden_size=size.width,
            intermediate_size=size.width * 8 // 3 // 16 * 16,
            num_hidden_layers=size.layers,
            num_attention_heads=heads,
            num_key_value_heads=max(1, heads // 3),
            bos_token_id=None,
            eos_token_id=[0, *self.tokenizer.convert_tokens_to_ids(ends)],
            pad_token_id=1,
            num_labels=1,
        )
        torch.manual_seed(0)
        kinds = {"model": AutoModelForCausalLM, "teacher": AutoModelForCausalLM}
        for name, kind in (kinds | {"scorer": AutoModelForSequenceClassification}).items():
            kind.from_config(config).save_pretrained(name)
            self.tokenizer.save_pretrained(name)

    def step(self, **settings) -> float:
        clock, rollout = StepClock(), {"problems": self.size.problems, "group": GROUP, "max_tokens": MAX_TOKENS}
        usual = {"model": "model", "data": self.rows[:256], "reward": coin, "rollout": rollout, "optim.lr": 1e-6}
        usual |= {"objective": "rloo", "optim.dtype": "float32"}
        settings = {name: value for name, value in (usual | settings).items() if value is not None}
        run = etude.train(steps=STEPS + 1, callbacks=[clock], out=tempfile.mkdtemp(dir="."), **settings)
        assert "tools" not in settings or any(row["logged/tool_calls"] for row in run.metrics)
        return per_token(clock)

    def step_ratio(self, **settings) -> float:
        return ratio(partial(self.step, **settings), self.step, self.size.repeats)

    def start(self, command: str) -> float:
        """A whole command that has next to nothing to do, with the default reward."""
        rows = ({"prompt": row["prompt"], "answer": row["working"]} for row in self.rows[:256])
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = ["model=model", "rollout.max_tokens=1", "optim.dtype=float32"]
        if command == "train":
            words += ["data.train=rows.jsonl", "steps=1", "rollout.problems=1"]
        else:
            words += ["data.eval=rows.jsonl", "eval.problems=1"]
        return time_ratio(
            lambda: python("-m", "etude", command, *words, f"out={tempfile.mkdtemp(dir='.')}"),
            partial(python, "-c", IMPORTS),
        )

    def evaluation(self, samples: int) -> float:
        rows = self.held_out[: len(self.held_out) // samples]
        settings = {"data.eval": rows, "eval.samples": samples, "rollout.max_tokens": MAX_TOKENS}
        settings["optim.dtype"] = "float32"  # As the baseline has.

        def plain() -> None:
            model = AutoModelForCausalLM.from_pretrained("model")
            tokenizer = AutoTokenizer.from_pretrained("model", padding_side="left")
            prompts = [row["prompt"] for row in rows for _ in range(samples)]
            sampling = {"do_sample": True, "top_k": 0} if samples > 1 else {}
            for start in range(0, len(prompts), PLAIN_BATCH):
                batch = tokenizer.apply_chat_template(
                    prompts[start : start + PLAIN_BATCH], add_generation_prompt=True, padding=True, return_tensors="pt"
                )
                tokens = model.generate(**batch, max_new_tokens=MAX_TOKENS, **sampling)
                for reply in tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True):
                    coin(reply)

        return time_ratio(partial(etude.evaluate, model="model", reward=coin, **settings), plain, self.size.repeats)

    def reward_model(self) -> float:
        """A group's replies are other problems' worked answers."""
        config, count = load_config({"reward.use": "scorer"}), self.size.problems
        problems = load_problems(self.held_out[:count], "train", config.data)
        attempts = [Attempt(problems[n // GROUP], self.rows[n]["working"], []) for n in range(count * GROUP)]
        model = AutoModelForSequenceClassification.from_pretrained("scorer")

        @torch.no_grad()
        def plain() -> None:
            talks = [[*a.problem.messages, {"role": "assistant", "content": a.text}] for a in attempts]
            model(**self.tokenizer.apply_chat_template(talks, padding=True, return_tensors="pt"))

        with closing(Grader(config)) as grader:
            grader.grade(attempts[:1])
            return time_ratio(partial(grader.grade, attempts), plain)

    def drop_in(self, **settings) -> float:
        clock, tokens = StepClock(), []

        def counted(completions, completion_ids, **_):
            tokens.extend(map(len, completion_ids))
            return list(map(coin, completions))

        class Timer(TrainerCallback):
            def on_step_end(self, *_, **__) -> None:
                clock.on_step({"tokens": sum(tokens)})

        def ours() -> float:
            config = GRPOConfig(
                tempfile.mkdtemp(dir="."),
                max_steps=STEPS + 1,
                per_device_train_batch_size=self.size.problems * GROUP,
                num_generations=GROUP,
                max_completion_length=MAX_TOKENS,
                bf16=False,
                **settings,
            )
            GRPOTrainer("model", counted, config, Dataset.from_list(self.rows[:256]), callbacks=[Timer()]).train()
            return per_token(clock)

        return ratio(ours, self.step, self.size.repeats)

    def export(self) -> float:
        rollout = {"problems": 1, "group": 2, "max_tokens": 2}
        run = etude.train(
            model="model",
            data=self.rows[:8],
            reward=coin,
            steps=1,
            rollout=rollout,
            optim={"lora_rank": 16, "dtype": "float32"},
            out="lora",
        )

        def plain() -> None:
            model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), run.model)
            model.merge_and_unload().bfloat16().save_pretrained(folder := tempfile.mkdtemp(dir="."))
            AutoTokenizer.from_pretrained("model").save_pretrained(folder)

        return time_ratio(
            lambda: etude.export(run.path, tempfile.mkdtemp(dir="."), "bfloat16", merge=True, check=False), plain, 7
        )


def code(file: Path, count: int | None) -> dict:
    """Gold solutions are the data set's and not a model's, so the plain side may run them unconfined."""
    config, seconds = load_config({"reward.use": "code"}), [0.0, 0.0]

    def sandboxed(problem) -> None:
        [grade] = grader.grade([Attempt(problem, read_program(problem).gold, [])])
        assert grade.correct, problem.place
        with suppress(ChildProcessError):
            while os.wait():  # Bubblewrap leaves a child to us, whose time counts only once it is waited for.
                pass

    def bare(problem) -> None:
        program = read_program(problem)
        parts = [program.exam.given, *program.sources(program.gold), *(source for source, _ in program.exam.steps)]
        subprocess.run([sys.executable, "-S", "-"], input="\n".join(parts), text=True, capture_output=True)

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with closing(Grader(config)) as grader:
        for problem in (problems := load_problems(str(file), "eval", config.data)[:count]):
            for side, work in enumerate((sandboxed, bare)):
                seconds[side] += timed(partial(work, problem))
    return {"Gold solutions passed": len(problems), "Times as long": seconds[0] / seconds[1]}


PLAIN_STEP = "A plain step, for each generated token"
# Each job's baseline, and what measures the ratio to it.
JOBS: dict[str, tuple[str, Callable[[Bench], float]]] = {
    "train-start": ("Importing torch and transformers' Llama", lambda bench: bench.start("train")),
    "eval-start": ("Importing torch and transformers' Llama", lambda bench: bench.start("eval")),
    "greedy-eval": ("`generate` in batches of 64", lambda bench: bench.evaluation(1)),
    "sampled-eval": ("`generate` in batches of 64", lambda bench: bench.evaluation(GROUP)),
    "reward-model": ("The model on one padded batch", Bench.reward_model),
    "export": ("peft's `merge_and_unload`, and saving", Bench.export),
    "kl": (PLAIN_STEP, lambda bench: bench.step_ratio(objective={"kl": 0.04})),
    "distillation": (PLAIN_STEP, lambda bench: bench.step_ratio(objective={"use": "distill", "teacher": "teacher"})),
    "tools": (PLAIN_STEP, lambda bench: bench.step_ratio(tools=[add])),
    "team": (PLAIN_STEP, lambda bench: bench.step_ratio(team={"use": Review, "turns": 1}, reward=None)),
    "drop-in": (PLAIN_STEP, Bench.drop_in),
}


def gsm8k_rows(data: Path) -> list[dict]:
    rows = map(json.loads, (data / "gsm8k_train.jsonl").read_text(encoding="utf-8").splitlines())
    return [{"prompt": [{"role": "user", "content": row["question"]}], "working": row["answer"]} for row in rows]


def overheads(options: Options) -> Table:
    """Each job's processor time over its baseline's, in fp32, so lower is better.

    The models are random Llamas: one 64 wide with two layers, whose figures are medians of three or more runs, and one
    with four of SmolLM2-135M's layers, mostly run once. Replies have up to 64 tokens. --data holds gsm8k_train.jsonl,
    for the prompts. It takes about five minutes.
    """
    jobs, questions = options.cases(JOBS), gsm8k_rows(options.data)
    rows = {name: {"Job": name, "Baseline": baseline} for name, (baseline, _) in jobs.items()}
    for label, size in ({"Small": TINY} if options.tiny else SIZES).items():
        with tempfile.TemporaryDirectory() as folder, chdir(folder), hushed(True):
            bench = Bench(size, questions)
            gc.freeze()  # A full collection would fall on one side by chance.
            for name, (_, measure) in jobs.items():
                # On a larger model, a whole command would time its step and its checkpoint.
                if label == "Small" or not name.endswith("-start"):
                    rows[name][label] = measure(bench)
    return Table(list(rows.values()), dict.fromkeys(SIZES, ".3g"))


def code_reward(options: Options) -> Table:
    """The `code` reward on every gold solution, against a bare `python -S` on each with its tests, in processor time.

    --data holds humaneval.jsonl (Chen et al. 2021) and mbpp.jsonl (Austin et al. 2021). It needs Linux and bubblewrap.
    """
    rows = [
        {"Data": name} | code(options.data / f"{name.lower()}.jsonl", 2 if options.tiny else None)
        for name in options.cases(dict.fromkeys(["HumanEval", "MBPP"]))
    ]
    return Table(rows, {"Gold solutions passed": ".0f"})
