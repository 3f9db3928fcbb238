"""A search's folder. docs/discovery.md describes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from etude.config import Config
from etude.discovery.candidates import Candidate
from etude.discovery.proposers.types import Reply, Request
from etude.errors import EtudeError
from etude.runs.changes import setting_changes
from etude.runs.folder import Log, RunFolder
from etude.types import Row
from etude.utils.files import write_text
from etude.utils.fingerprints.code import Parts, changed_names

# Who proposes, when the search ends, and how the winner is measured change nothing that is recorded.
FREE = (
    "proposer.",
    "search.iterations",
    "search.target",
    "search.final",
    "search.controllers",
    "search.compile_",
    "search.program_",
)
PLACES = ("search.worker", "search.ray", "task.processes")


class SearchFolder(RunFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.candidates = Log(self.path / "candidates.jsonl")
        self.exchanges = self.path / "proposals"
        self.result = self.path / "result.json"
        self.interface = self.path / "interface.py"
        self.policy = self.path / "policy.npz"
        self.picture = self.path / "episode.png"
        self.animation = self.path / "episode.gif"

    def _has_begun(self) -> bool:
        return any(self.candidates.rows()) or any(self.exchanges.glob("*.reply.*")) or self.result.exists()

    def check_can_continue(self, config: Config, digests: dict[str, str], code: Parts) -> None:
        """`code` is the fingerprint of the task's code."""
        if not self._manifest.exists():
            outputs = [self.candidates.path, self.exchanges, self.result, self.interface, self.policy, self.picture]
            return self._check_unclaimed([*outputs, self.animation])
        manifest = self.manifest()
        if "task.use" not in manifest["settings"]:
            raise EtudeError(f"{self.path} holds a training run. Choose another `out`.")
        if not self._has_begun():
            return
        free = (*FREE, *PLACES)
        changes = [change for change in setting_changes(manifest["settings"], config) if not change.startswith(free)]
        if edited := changed_names(manifest.get("fingerprints", {}).get("code", {}), code):
            changes.append(f"the task's code has changed, in {', '.join(f'`{name}`' for name in edited if name)}")
        if digests != manifest["data"]:
            changes.append("the task's `success`, fields, actions or steps have changed")
        if changes:
            raise EtudeError(
                f"{self.path} holds a search with other settings: {'; '.join(changes)}. "
                "Put them back to resume it, or choose another `out`."
            )

    @contextmanager
    def claimed(self, config: Config, digests: dict[str, str], code: Parts) -> Iterator[None]:
        with self.locked():
            self.check_can_continue(config, digests, code)
            stored = self.manifest() if self.has_begun() else {}
            self.record(config, digests, {"fingerprints": {"code": code}, "upgraded": stored.get("upgraded", [])})
            yield

    def history(self) -> list[Candidate]:
        try:
            return [Candidate(**row) for row in self.candidates.rows()]
        except TypeError:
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
        more = json.loads(usage.read_bytes()) if usage.exists() else {}
        return Reply(text.read_text(encoding="utf-8", errors="replace"), **more)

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
