"""A search's folder. docs/discovery.md describes it."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from etude.config import SearchConfig
from etude.discovery.archive import Archive
from etude.discovery.candidates import Candidate
from etude.discovery.proposers.types import Reply, Request
from etude.discovery.rates import rate_interval
from etude.discovery.strategy import Plan
from etude.errors import EtudeError
from etude.runs.base_folder import BaseFolder, Log
from etude.runs.changes import setting_changes
from etude.runs.upgrade.searches import upgraded_candidate, upgraded_result
from etude.types import Row
from etude.utils.files import read_record, write_text
from etude.utils.fingerprints.code import Parts, changed_names

CHANGED = {
    "task.use": "the task's fields, actions or steps have changed",
    "search.programs": "a program of search.programs has changed",
}


class SearchFolder(BaseFolder):
    SCHEMA = SearchConfig

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.candidates = Log(self.path / "candidates.jsonl")
        self.own = Log(self.path / "own.jsonl")
        self._pending = self.path / "pending"
        self.exchanges = self.path / "proposals"
        self.result = self.path / "result.json"
        self.interface = self.path / "interface.py"
        self.policy = self.path / "policy.npz"
        self.picture = self.path / "episode.png"
        self.animation = self.path / "episode.gif"

    def _has_progress(self) -> bool:
        replies = self.exchanges.glob("*.reply.*")
        return any(self.candidates.rows()) or any(replies) or self.result.exists()

    @contextmanager
    def claimed(self, config: SearchConfig, spaces: str, code: Parts, given: Sequence[str]) -> Iterator[None]:
        """Hold the folder, and record the search in it.

        `spaces` describes the task, `code` fingerprints it, and `given` has the sources of the user's programs.
        """
        outputs = [self.candidates.path, self.exchanges, self.result, self.interface, self.policy]
        self._check_ours([*outputs, self.picture, self.animation, self.own.path, self._pending])
        with self.locked():
            stored = self.manifest() if self.has_begun() else {}
            digests = {"task.use": spaces} | (
                {"search.programs": hashlib.sha256(json.dumps(given).encode()).hexdigest()} if given else {}
            )
            if stored:
                self._check_unchanged(stored, config, digests, code)
            else:  # These are of a search that stopped before its first program, and may have had other settings.
                self.own.path.unlink(missing_ok=True)
                shutil.rmtree(self._pending, ignore_errors=True)
            kept = {"upgraded": stored["upgraded"]} if "upgraded" in stored else {}
            self.record(config, digests, {"fingerprints": {"code": code}} | kept)
            yield

    def _check_unchanged(self, manifest: Row, config: SearchConfig, digests: dict[str, str], code: Parts) -> None:
        changes = setting_changes(manifest["settings"], config)
        if edited := changed_names(manifest["fingerprints"]["code"], code):
            changes.append(f"the task's code has changed, in {', '.join(f'`{name}`' for name in edited if name)}")
        changes += [change for key, change in CHANGED.items() if digests.get(key) != manifest["data"].get(key)]
        if changes:
            raise EtudeError(
                f"{self.path} holds a search with other settings: {'; '.join(changes)}. "
                "Put them back to resume it, or choose another `out`."
            )

    def read_result(self) -> Row:
        """The contents of result.json, or nothing."""
        result, episodes = read_record(self.result), self.manifest()["settings"]["search.episodes"]
        return result and upgraded_result(result, partial(rate_interval, episodes=episodes))

    def _read(self, log: Log) -> list[Candidate]:
        try:
            return [Candidate(**upgraded_candidate(row)) for row in log.rows()]
        except (AttributeError, KeyError, TypeError):
            raise EtudeError(f"{log.path} is damaged.") from None

    def archive(self) -> Archive:
        return Archive(self._read(self.own) + self._read(self.candidates))

    def mended_archive(self) -> Archive:
        """The recorded candidates. Mends what a kill may have left: half a line, or a missing row of metrics."""
        archive = self.archive()
        self.candidates.rewind(self.candidates.path.read_bytes().rfind(b"\n") + 1 if archive.history else 0)
        self.metrics.rewind(0)
        self.metrics.append(metric_rows(archive.history))
        return archive

    def add_candidate(self, candidate: Candidate, history: list[Candidate]) -> Row:
        """Record a candidate. Unless it is the task's own, it is the last of `history`, and has a row of metrics."""
        row = metric_rows(history)[-1] if candidate.number else {}
        if candidate.number:
            self.candidates.append([asdict(candidate)])
            self.candidates.flush()
            self.metrics.append([row])
        else:
            self.own.replace([asdict(candidate)])
        for kind in ("plan", "candidate"):
            self._pending_log(candidate.number, kind).path.unlink(missing_ok=True)
        return row

    def _pending_log(self, number: int, kind: str) -> Log:
        return Log(self._pending / f"{number:04d}.{kind}.jsonl")

    def save_pending(self, found: Plan | Candidate) -> None:
        """Keep the plan of a candidate that is under way, or the candidate itself until its turn to be recorded."""
        self._pending.mkdir(exist_ok=True)
        self._pending_log(found.number, type(found).__name__.lower()).replace([asdict(found)])

    def pending_plan(self, number: int) -> Plan | None:
        return next((Plan(**row) for row in self._pending_log(number, "plan").rows()), None)

    def pending_candidate(self, number: int) -> Candidate | None:
        return next(iter(self._read(self._pending_log(number, "candidate"))), None)

    def tokens(self, history: list[Candidate]) -> int:
        """All that the proposer has spent, also on replies that came after the search had ended."""
        usages = self.exchanges.glob("[0-9]*-[0-9].usage.json")
        later = [read_record(file)["tokens"] for file in usages if int(file.name.partition("-")[0]) > len(history)]
        return sum(candidate.tokens for candidate in history) + sum(later)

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
