"""A search's folder. docs/discovery.md describes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from etude.config import SearchConfig
from etude.discovery.candidates import Candidate
from etude.discovery.proposers.types import Reply, Request
from etude.discovery.rates import rate_interval
from etude.errors import EtudeError
from etude.runs.base_folder import BaseFolder, Log
from etude.runs.changes import setting_changes
from etude.runs.upgrade.searches import upgraded_candidate, upgraded_result
from etude.types import Row
from etude.utils.files import read_record, write_text
from etude.utils.fingerprints.code import Parts, changed_names


class SearchFolder(BaseFolder):
    SCHEMA = SearchConfig

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.candidates = Log(self.path / "candidates.jsonl")
        self.exchanges = self.path / "proposals"
        self.result = self.path / "result.json"
        self.interface = self.path / "interface.py"
        self.policy = self.path / "policy.npz"
        self.picture = self.path / "episode.png"
        self.animation = self.path / "episode.gif"

    def _has_progress(self) -> bool:
        return any(self.candidates.rows()) or any(self.exchanges.glob("*.reply.*")) or self.result.exists()

    @contextmanager
    def claimed(self, config: SearchConfig, spaces: str, code: Parts) -> Iterator[None]:
        """Hold the folder, and record the search in it. `spaces` describes the task, and `code` fingerprints it."""
        outputs = [self.candidates.path, self.exchanges, self.result, self.interface, self.policy]
        self._check_ours([*outputs, self.picture, self.animation])
        with self.locked():
            stored = self.manifest() if self.has_begun() else {}
            if stored:
                self._check_unchanged(stored, config, spaces, code)
            kept = {"upgraded": stored["upgraded"]} if "upgraded" in stored else {}
            self.record(config, {"task.use": spaces}, {"fingerprints": {"code": code}} | kept)
            yield

    def _check_unchanged(self, manifest: Row, config: SearchConfig, spaces: str, code: Parts) -> None:
        changes = setting_changes(manifest["settings"], config)
        if edited := changed_names(manifest["fingerprints"]["code"], code):
            changes.append(f"the task's code has changed, in {', '.join(f'`{name}`' for name in edited if name)}")
        if spaces != manifest["data"]["task.use"]:
            changes.append("the task's fields, actions or steps have changed")
        if changes:
            raise EtudeError(
                f"{self.path} holds a search with other settings: {'; '.join(changes)}. "
                "Put them back to resume it, or choose another `out`."
            )

    def read_result(self) -> Row:
        """The contents of result.json, or nothing."""
        result, episodes = read_record(self.result), self.manifest()["settings"]["search.episodes"]
        return result and upgraded_result(result, partial(rate_interval, episodes=episodes))

    def history(self) -> list[Candidate]:
        try:
            return [Candidate(**upgraded_candidate(row)) for row in self.candidates.rows()]
        except (AttributeError, KeyError, TypeError):
            raise EtudeError(f"{self.candidates.path} is damaged.") from None

    def read_candidates(self) -> list[Candidate]:
        """The recorded candidates. Mends what a kill may have left: half a line, or a missing row of metrics."""
        candidates = self.history()
        self.candidates.rewind(self.candidates.path.read_bytes().rfind(b"\n") + 1 if candidates else 0)
        self.metrics.rewind(0)
        self.metrics.append(metric_rows(candidates))
        return candidates

    def add_candidate(self, history: list[Candidate]) -> Row:
        """Append the last candidate of `history` to the folder's files, and return its row of metrics."""
        self.candidates.append([asdict(history[-1])])
        self.candidates.flush()
        self.metrics.append([row := metric_rows(history)[-1]])
        return row

    def saved_reply(self, request: Request) -> Reply | None:
        """The reply to this request, if one was saved before the search was stopped."""
        text, usage = (self.exchanges / f"{request.name}.{kind}" for kind in ("reply.md", "usage.json"))
        if not text.exists():
            return None
        return Reply(text.read_text(encoding="utf-8", errors="replace"), **read_record(usage))

    def save_prompt(self, request: Request) -> None:
        self.exchanges.mkdir(exist_ok=True)
        write_text(self.exchanges / f"{request.name}.prompt.md", request.prompt)

    def save_reply(self, request: Request, reply: Reply) -> None:
        if reply.tokens:
            write_text(
                self.exchanges / f"{request.name}.usage.json",
                json.dumps({"tokens": reply.tokens, "cut_off": reply.cut_off}),
            )
        write_text(self.exchanges / f"{request.name}.reply.md", reply.text)


def metric_rows(history: list[Candidate]) -> list[Row]:
    rows, best, tokens, seconds = [], None, 0, 0.0
    for candidate in history:
        best = candidate if candidate.result and (best is None or candidate.fitness > best.fitness) else best
        tokens, seconds = tokens + candidate.tokens, seconds + candidate.seconds
        totals = {"best_success": best and best.success, "tokens": tokens, "seconds": seconds}
        rows.append({"step": candidate.number, "success": candidate.success} | totals)
    return rows
