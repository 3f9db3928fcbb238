import json
from typing import Annotated

import typer

from etude.cli.common import AsJson, data_output, split_arguments
from etude.runs.tables import text_table
from etude.types import Row

Words = typer.Argument(metavar="CONFIG_OR_RUN [key=value]...", help="A TOML file, a recipe or a run folder.")
LEGEND = """\
Bias and error are relative to the full gradient of the same batch. An unbiased design's bias is about its standard
error. Efficiency is noise × tokens with every rollout finished, over the same with the design; above 1 is better."""


def command(
    words: Annotated[list[str], Words],
    practice: Annotated[int, typer.Option(min=1, max=10_000, help="Batches that the predictor trains on first.")] = 16,
    batches: Annotated[int, typer.Option(min=2, max=10_000, help="Batches to take gradients of.")] = 8,
    replays: Annotated[int, typer.Option(min=100, max=1_000_000, help="Draws of each design on each batch.")] = 20_000,
    as_json: AsJson = False,
) -> None:
    """Measure the bias and noise of pair and two-level on your model's own gradients, and say whether they would pay.

    It trains and writes nothing. It costs about as much as --practice + 3 × --batches training steps.
    """
    from etude.jobs.frozen import audit_job

    with data_output() as output:
        result = audit_job(*split_arguments(words), practice, batches, replays)
        print(json.dumps(result) if as_json else _text(result), file=output)


def _text(result: Row) -> str:
    rows = [
        {
            "Design": row["design"],
            "Tokens": f"{row['tokens']:.0%}",
            "Bias": f"{row['bias']:.4f}",
            "Standard error": f"{row['bias_standard_error']:.4f}",
            "Biased": "yes" if row["biased"] else "no",
            "Mean squared error": f"{row['mse']:.3f}",
            "Efficiency": "(biased)" if row["biased"] else f"{row['efficiency']:.2f}",
        }
        for row in result["designs"]
    ]
    facts = (
        f"Rewards differ in {result['informative_groups']} of {result['groups']} groups. "
        f"The predictor's skill is {result['predictor_skill']:.2f}, where 0 is none and 1 is perfect."
    )
    if not all(row["biased"] for row in result["designs"][2:4]):
        facts += (
            "\nA design without pair weights is biased, but here by too little to see. "
            "More --replays or a lower allocation.budget bring it out."
        )
    return "\n\n".join([text_table(rows), LEGEND, f"{facts}\n{result['verdict']}"])
