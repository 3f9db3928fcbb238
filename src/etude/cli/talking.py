"""The commands that talk to a model."""

from typing import Annotated

from typer import Argument, Option

from etude.cli.arguments import data_output
from etude.cli.commands import TAKES_SETTINGS, app
from etude.config.sources import parse_overrides

Model = Annotated[
    str, Argument(metavar="RUN", help="A run's folder, a checkpoint, its best/, an export, or a name on the hub.")
]
Overrides = Annotated[list[str] | None, Argument(metavar="[key=value]...", help="Settings, such as eval.max_tokens.")]
BaseModel = Option(metavar="NAME", help="The base model, where the run does not name it. It implies --base.")
Image = Option(metavar="FILE", help="An image to show with each conversation's first message. Give it once for each.")
History = Option("--history", help="Take standard input's lines as one conversation, and not as one each.")
AsJson = Option("--json", help="Read each line as JSON, a text or a list of messages, and print JSON lines.")


@app.command(context_settings=TAKES_SETTINGS)
def chat(
    run: Model,
    words: Overrides = None,
    base: Annotated[bool, Option("--base", help="Show the base model's reply beside the trained one's.")] = False,
    base_model: Annotated[str | None, BaseModel] = None,
    image: Annotated[list[str] | None, Image] = None,
    role: Annotated[str | None, Option(metavar="NAME", help="The role, if each has its own model.")] = None,
    history: Annotated[bool, History] = False,
    as_json: Annotated[bool, AsJson] = False,
) -> None:
    """Talk to a trained model, at a terminal or through standard input.

    It has the run's own prompt, and replies as it did in evaluation.

    \b
    etude chat runs/mine --base
    etude chat runs/mine < questions.txt
    """
    from etude.jobs.talking import ChatOptions, chat_job

    options = ChatOptions(base, base_model, image or (), role, history, as_json)
    with data_output() as output:
        chat_job(run, parse_overrides(words or []), options, output)


Host = Option(help="The address to listen on. Any but this machine's own needs a key in ETUDE_API_KEY.")


@app.command(context_settings=TAKES_SETTINGS)
def serve(
    run: Model,
    words: Overrides = None,
    host: Annotated[str, Host] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
) -> None:
    """Serve a trained model with OpenAI's chat API.

    It has the run's own prompt. If ETUDE_API_KEY is set, each request must give that key.

    \b
    etude serve runs/mine
    """
    from etude.jobs.talking import serve_job

    serve_job(run, parse_overrides(words or []), host, port)
