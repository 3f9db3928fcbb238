"""Imitation on larger models and on bare answers, and a step's time against TRL's `SFTTrainer`."""

import statistics
import tempfile
from functools import partial

import shapes
import suite
from measuring.arms import compare
from measuring.options import Options, cached
from measuring.results import Table
from measuring.timing import clocks, spans, unsaved
from workloads import MODEL

import etude
from etude.runs.events import IMITATED

BUDGET = {"steps": 24, "eval.every": 0, "eval.problems": 150, "checkpoint.every": 0}
LARGER = {
    "360M, routing": ("routing", {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}),
    "360M, function calls": ("function-calls", {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}),
    "1.7B with LoRA, routing": ("routing", {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "optim.lora_rank": 16}),
}

BATCH, TIMED_STEPS, REPLY_TOKENS, OWN_TOKENS = 16, 2, 16, 32
# By case: the tokens that all prompts begin with, and the speed to reach.
SHARING = {"A common prompt of 256 tokens": (256, 5.0), "Nothing shared": (0, 1.5)}


def larger_models(options: Options) -> Table:
    """The defaults for 24 steps on models that they were not tuned on, with one seed and 150 held-out problems.

    --data is as for `first-try`. A run takes 3 to 10 minutes.
    """
    rows = []
    for name, (task, model) in options.cases(LARGER).items():
        given = suite.task(options, task).settings | BUDGET | model
        [arm] = compare(options, None, given, {"defaults": {}}, options.seeds([0]), name).values()
        rows.append({"Model and task": name, "Before": arm.accuracy_before, "After": arm.accuracy["mean"]})
    return Table(rows)


def reasoning(options: Options) -> Table:
    """GSM8K with bare numbers for answers: the length of held-out replies before and after 4 small steps, on one seed.

    --data holds gsm8k_train.jsonl and gsm8k_test.jsonl. It takes 2 minutes.
    """

    def bare(row: dict) -> dict:
        return {"question": row["question"], "answer": row["answer"].rpartition("#### ")[2]}

    task = suite.mapped(suite.read(options.data, "gsm8k"), bare) | {"model": MODEL, "reward": "math"}
    task |= BUDGET | {"steps": 4, "eval.problems": 16, "rollout.problems": 2, "rollout.group": 4}
    arms = {"The defaults": {}, "Told to imitate the answers": {"imitation.column": "answer"}}
    rows = []
    for name, arm in compare(options, None, task, arms, options.seeds([0])).items():
        [(before, after)], [metrics] = arm.evaluations(), arm.metrics
        row = {"Arm": name, "Steps that imitated": sum(IMITATED in row for row in metrics)}
        rows.append(row | {"Tokens before": before["eval_length"], "Tokens after": after["eval_length"]})
    return Table(rows, dict.fromkeys(rows[0], ".0f"))


def etude_seconds(model: str, rows: list[dict]) -> float:
    marks = []

    def mark(row: dict) -> bool:
        """It ends the run a step early, since a run's last step also checks the model that it will save."""
        marks.append(clocks())
        return len(marks) > TIMED_STEPS

    with unsaved(), tempfile.TemporaryDirectory() as out:
        etude.train(model=model, data=rows, reward="none", imitation={"batch": BATCH}, callbacks=[mark], out=out)
    return statistics.median(spans(marks)["processor_seconds"])


def trl_seconds(model: str, rows: list[dict]) -> float:
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer
    from trl_side import StepClock

    from etude.models.hardware import keep_freed_memory

    keep_freed_memory(True)  # As Etude does for itself.
    with tempfile.TemporaryDirectory() as out:
        fastest = {"gradient_checkpointing": False, "bf16": torch.cpu._is_avx512_bf16_supported(), "use_cpu": True}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "pad_to_multiple_of": None}
        config = SFTConfig(out, per_device_train_batch_size=BATCH, max_steps=1 + TIMED_STEPS, **fastest, **quiet)
        SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), callbacks=[clock := StepClock()]).train()
    return statistics.median(spans(clock.marks)["processor_seconds"][1:])


def step_speed(options: Options) -> Table:
    """A step of 16 rows on one thread, at SmolLM2-135M's shape. Each row has 32 tokens of its own and a reply of 16.

    The rows are of one length, so TRL pads nothing. Both sides keep fp32 weights, and use bf16 if the processor has it.
    """
    shape, table, missed = "tiny" if options.tiny else "SmolLM2-135M", [], []
    shapes.save_checkpoint(shape, model := str(options.out / "model"))

    def texts(count: int, tokens: int) -> list[str]:
        return [row["prompt"][0]["content"] for row in shapes.random_rows(shape, count, tokens)]

    for name, (common, target) in options.cases(SHARING).items():
        count, [opening] = BATCH * (1 + TIMED_STEPS), texts(1, common)
        pairs = zip(texts(count, OWN_TOKENS), texts(count, REPLY_TOKENS), strict=True)
        rows = [{"prompt": f"{opening} {own}", "completion": f" {reply}"} for own, reply in pairs]
        theirs, ours = (
            cached(options.out / f"{side.__name__}-{common}.json", partial(shapes.apart, side, model, rows))
            for side in (trl_seconds, etude_seconds)
        )
        table.append({"Rows": name, "TRL, s": theirs, "Etude, s": ours, "Speed": theirs / ours, "Target": target})
        missed += [name] * (theirs / ours < target)
    return Table(table, {"Target": "g"}, missed=missed)
