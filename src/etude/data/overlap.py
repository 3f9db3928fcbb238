"""Held-out problems that are also trained on."""

from collections.abc import Mapping, Sequence

from etude.types import Problem


def overlap(held_out: Sequence[Problem], trained: Mapping[str, Sequence[Problem]]) -> list[str]:
    """A sentence for each set of `trained` that has some of them, apart from case and spacing."""
    keys = list(map(_key, held_out))
    wanted, sentences = set(keys), []
    for name, problems in trained.items() if keys else ():
        places = {key: problem.place for problem in reversed(problems) if (key := _key(problem)) in wanted}
        if shared := [(problem, places[key]) for problem, key in zip(held_out, keys, strict=True) if key in places]:
            sentences.append(
                f"{len(shared)} of {len(keys)} held-out problems are also in {name}, so held-out accuracy may be too "
                f"high. The first is {shared[0][0].place}, which repeats {shared[0][1]}."
            )
    return sentences


def _key(problem: Problem) -> str:
    """A system prompt is left out: the same question under another is still known."""
    texts = (message["content"] for message in problem.messages if message["role"] != "system")
    return " ".join(" ".join(texts).casefold().split())
