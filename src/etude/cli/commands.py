"""The commands. Each imports its job only when it runs, so that `--help` and the light commands start quickly."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from etude.cli.arguments import data_output, parse_seeds, split_arguments
from etude.config import recipes
from etude.config.sources import parse_overrides
from etude.errors import EtudeError
from etude.runs.upgrade import settings_in
from etude.utils.console import note, printable

app = typer.Typer(
    help="Reinforcement learning for language models. Start with `etude train quickstart`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Unknown options reach the settings, whose errors say what to write instead.
TAKES_SETTINGS = {"ignore_unknown_options": True}

ConfigWords = Annotated[
    list[str] | None,
    Argument(metavar="[CONFIG] [key=value]...", help="A TOML file or a recipe, and settings to override."),
]
RunWords = Annotated[
    list[str],
    Argument(metavar="CONFIG_OR_RUN [key=value]...", help="A run, its checkpoint or best/, a TOML file or a recipe."),
]
Overrides = Annotated[list[str] | None, Argument(metavar="[key=value]...", help="Settings, such as data.prompt.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


@app.command(context_settings=TAKES_SETTINGS)
def train(words: ConfigWords = None) -> None:
    """Train a model. The same command again resumes.

    \b
    etude train quickstart
    etude train model=NAME data.train=train.jsonl data.eval=test.jsonl reward.use=math
    etude train grpo.yaml     as `trl grpo --config` takes it
    """
    from etude.jobs.training import train_job

    if words and (words[0] == "--config" or words[0].lower().endswith((".yaml", ".yml"))):
        from etude.trl.script import train_from_yaml

        train_from_yaml(words[words[0] == "--config" :])
    else:
        train_job(settings_in(*split_arguments(words)))


@app.command("eval", context_settings=TAKES_SETTINGS)
def evaluate(words: RunWords) -> None:
    """Print held-out rewards and pass@k as JSON.

    It gives each reward's mean and, where right is known, pass@k with 95% intervals.

    \b
    etude eval runs/quickstart                  one greedy answer a problem
    etude eval runs/quickstart eval.samples=8   pass@1, 2, 4 and 8, sampled
    """
    from etude.jobs.frozen import evaluate_job

    with data_output() as output:
        print(json.dumps(evaluate_job(*split_arguments(words))), file=output)


@app.command(context_settings=TAKES_SETTINGS)
def inspect(
    file: Annotated[
        str, Argument(metavar="FILE", help="A data file, a hub data set, a built-in task, or a TOML file.")
    ],
    words: Overrides = None,
) -> None:
    """Print each row as Etude reads it, and its reward if it has a `completion`.

    With model=NAME, also print the text that the model would see, and its length in tokens.
    """
    from etude.jobs.inspection import inspect_rows

    given = parse_overrides(words or [])
    settings = settings_in(file, given) if file.endswith(".toml") else given | {"data.train": file}
    with data_output() as output:
        for row in inspect_rows(settings):
            print(json.dumps(row, default=str), file=output)


Card = Option(min=1, max=1000, metavar="GB", help="Plan for a GPU of this size, and not for this machine.")


@app.command(context_settings=TAKES_SETTINGS)
def plan(words: ConfigWords = None, card: Annotated[float | None, Card] = None, as_json: AsJson = False) -> None:
    """Print the memory that training would take, without loading weights.

    If it would not fit, say the smallest change that would, and exit with 1.
    """
    from etude.jobs.planning import plan_job, plan_text

    with data_output() as output:
        result = plan_job(settings_in(*split_arguments(words)), card)
        print(json.dumps(result) if as_json else plan_text(result), file=output)
    if not result["fits"]:
        raise typer.Exit(1)


Vary = Option(metavar="KEY=A,B", help="An arm for each value. Given again, an arm for each combination.")
Arm = Option(metavar="'NAME: key=value ...'", help="An arm with its own settings. Give it once for each.")
Seeds = Option(metavar="0,1,2", help="The seeds that each arm runs with. 0-9 is a range.")
Processes = Option(min=1, max=1024, help="Runs at a time. [default: one for each GPU, or for each core up to 4]")


@app.command(context_settings=TAKES_SETTINGS)
def compare(
    words: ConfigWords = None,
    vary: Annotated[list[str] | None, Vary] = None,
    arm: Annotated[list[str] | None, Arm] = None,
    seeds: Annotated[str, Seeds] = "0-4",
    processes: Annotated[int | None, Processes] = None,
    as_json: AsJson = False,
) -> None:
    """Train arms × seeds, and compare each arm with the first.

    The same command again resumes.

    \b
    etude compare chains-wide --vary allocation.use=full,two-level --seeds 0,1,2
    etude compare chains-wide --arm 'full:' --arm 'half: rollout.problems=8 optim.lr=1e-4'
    """
    from etude.jobs.comparing import compare_job, make_arms
    from etude.runs.comparison import comparison_text

    if any(word.isdecimal() for word in words or []):
        raise EtudeError("Put commas between the seeds, and no spaces: --seeds 0,1,2.")
    with data_output() as output:
        result = compare_job(*split_arguments(words), make_arms(arm or [], vary or []), parse_seeds(seeds), processes)
        print(json.dumps(result) if as_json else comparison_text(result), file=output)


@app.command(context_settings=TAKES_SETTINGS)
def audit(
    words: RunWords,
    practice: Annotated[int, Option(min=1, max=10_000, help="Batches that the predictor trains on first.")] = 16,
    batches: Annotated[int, Option(min=2, max=10_000, help="Batches to take gradients of.")] = 8,
    replays: Annotated[int, Option(min=100, max=1_000_000, help="Draws of each design on each batch.")] = 20_000,
    as_json: AsJson = False,
) -> None:
    """Measure whether pair and two-level would pay, on your model's own gradients.

    It shows their bias and noise, and trains and writes nothing. It costs about --practice + 3 × --batches steps.
    """
    from etude.jobs.frozen import audit_job, audit_text

    with data_output() as output:
        result = audit_job(*split_arguments(words), practice, batches, replays)
        print(json.dumps(result) if as_json else audit_text(result), file=output)


Try = Option("--try", metavar="PROGRAM.py", help="Assess this one interface, and print JSON.")


@app.command(context_settings=TAKES_SETTINGS)
def discover(words: ConfigWords = None, program: Annotated[Path | None, Try] = None) -> None:
    """Search for a control task's observation and reward.

    The same command again resumes.

    \b
    etude discover grid-easy
    etude discover grid-hard proposer.model=NAME proposer.url=http://localhost:8080/v1
    etude discover panda --try mine.py
    """
    from etude.discovery.job import discover_job, try_job

    settings = settings_in(*split_arguments(words))
    with data_output() as output:
        result = try_job(settings, program) if program else discover_job(settings)
        if program:
            print(json.dumps(result), file=output)
    if "error" in result:
        raise typer.Exit(1)


Quantize = Option(metavar="TYPE", help="Quantise a GGUF file, as with q8_0 or q4_k_m.")
Checked = Option("--check/--no-check", help="Score the export and the run on held-out problems.")
Push = Option(metavar="NAME", help="Upload the export to this repository of the Hugging Face hub.")


@app.command(context_settings=TAKES_SETTINGS)
def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run's folder, one of its checkpoints/step-N, or its best/.")],
    words: Annotated[list[str] | None, Argument(metavar="[key=value]...", help="Settings for the check.")] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="[default: RUN/export-STEP]")] = None,
    format: Annotated[str, Option(help="transformers, or gguf for llama.cpp and Ollama.")] = "transformers",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    quantize: Annotated[str | None, Quantize] = None,
    merge: Annotated[bool, Option("--merge", help="Fold the adapter into the model.")] = False,
    model: Annotated[str | None, Option(help="The base, if it has moved or was a Python object.")] = None,
    check: Annotated[bool, Checked] = True,
    push: Annotated[str | None, Push] = None,
    public: Annotated[bool, Option("--public", help="Make the uploaded repository public.")] = False,
) -> None:
    """Write a model that stands alone, for transformers, llama.cpp or Ollama.

    It is checked on held-out problems. If it has lost the run's gain, the command says so and exits with 1.

    \b
    etude export runs/mine --out mine
    etude export runs/mine --format gguf --quantize q8_0 --out mine-gguf
    etude export runs/mine --dtype bfloat16 --push me/mine
    """
    from etude.jobs.exporting import export_job

    if public and not push:
        raise EtudeError("--public is for an upload. Add --push NAME.")
    changes = parse_overrides(words or [])
    export_job(
        run,
        out,
        dtype,
        merge,
        model,
        format=format,
        quantize=quantize,
        check=check,
        changes=changes,
        push=push,
        private=not public,
    )


Runs = Argument(metavar="RUN...", help="Folders of runs, searches or comparisons. They may still be running.")
Page = Option(
    metavar="FILE",
    help="The page. [default: one run's report.html; for several ./report.html, or ./overlay.html in a run's folder]",
)


@app.command()
def report(runs: Annotated[list[Path], Runs], out: Annotated[Path | None, Page] = None) -> None:
    """Write a run's report again, or lay several runs over each other."""
    from etude.jobs.reporting import report_job

    note(f"The report is {report_job(runs, out)}.")


Column = Option(metavar="COLUMN", help="A column of the data. By default level, or else prompt_length.")


@app.command()
def choices(run: Run, by: Annotated[str | None, Column] = None, as_json: AsJson = False) -> None:
    """Show which problems a run drew over time.

    The table has each value's share of a column.
    """
    from etude.jobs.reporting import choices_job, choices_text

    result = choices_job(run, by)
    print(json.dumps(result) if as_json else choices_text(result))


@app.command(context_settings=TAKES_SETTINGS)
def score(
    run: Run,
    file: Annotated[str, Argument(metavar="FILE", help="A file, a hub data set or a built-in task.")],
    words: Overrides = None,
) -> None:
    """Print how much the run's curator would want each problem, as JSON lines.

    `score` is the curator's logit for choosing it, and `success` the predicted share of right replies. While the
    curator chooses, `weight` is how many times likelier than the file's average the problem is to be chosen.
    """
    from etude.jobs.inspection import score_rows

    with data_output() as output:
        for row in score_rows(run, parse_overrides(words or []) | {"data.train": file}):
            print(json.dumps(row, default=str), file=output)


@app.command()
def transcript(run: Run, step: Annotated[int | None, Option(min=1, help="[default: the last]")] = None) -> None:
    """Show a team's episode: each role's prompt, its candidates, and the one chosen."""
    from etude.jobs.reporting import transcript_job

    print(printable(transcript_job(run, step)))


@app.command("recipes")
def show_recipes(name: Annotated[str | None, Argument(metavar="[NAME]", help="The recipe to print.")] = None) -> None:
    """List the bundled configurations, or print one to start your own from."""
    if name is not None:
        print(recipes.text(name), end="")
        return
    width = max(map(len, recipes.names()))
    for known in recipes.names():
        print(f"{known:<{width}}  {recipes.summary(known)}")
