"""suspects.jsonl: the training problems that the curriculum takes to be broken."""

from collections import defaultdict
from collections.abc import Iterable

from etude.errors import EtudeError
from etude.images import readable
from etude.protocols import Curriculum
from etude.types import Problem, Row, Suspect
from etude.utils import plugins

# Of a longer prompt, the end is kept: that is where the question is.
MAX_CHARS = 1000


def suspects_of(curriculum: Curriculum) -> list[Suspect]:
    """What the curriculum's `suspects` gives, checked."""
    given, source = curriculum.suspects(), plugins.place_of(curriculum, "suspects")
    suspects = plugins.guarded(source, None, list, given) if isinstance(given, Iterable) else [given]
    if odd := [each for each in suspects if not (isinstance(each, Suspect) and isinstance(each.problem, Problem))]:
        raise EtudeError(f"{source} gave {odd[0]!r:.80}. It must give a list of etude.Suspect(problem, reason).")
    return list(suspects)


def suspect_rows(curriculum: Curriculum) -> list[Row]:
    return [
        {
            "place": problem.place,
            "reason": str(reason),
            "prompt": readable(problem.messages[-1]["content"])[-MAX_CHARS:],
            "answer": problem.answer and problem.answer[-MAX_CHARS:],
            "reply": str(reply),
        }
        for problem, reason, reply in suspects_of(curriculum)
    ]


def by_reason(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["reason"]].append(row)
    return dict(grouped)
