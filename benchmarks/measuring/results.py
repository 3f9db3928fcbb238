"""Results as data, in results/NAME.json, and the tables that docs/results.md makes of them.

On the page, `<!--table:NAME-->` and `<!--end-->` enclose a table, and `python benchmarks/run.py --page` fills it in.
"""

import json
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash

from etude import EtudeError
from etude.runs.tables import text_table
from etude.utils.files import write_text
from measuring.figures import text

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "benchmarks/results", ROOT / "docs/results.md"
# The files that a figure depends on, as git names them.
CODE = ("src", "examples", "benchmarks", ":!benchmarks/results", ":!*.md")
MARKED_TABLE = re.compile(r"<!--table:([\w-]+)-->\n.*?<!--end-->", re.DOTALL)


@dataclass(frozen=True)
class Table:
    """What an experiment returns."""

    rows: list[dict]
    """Cells by column, of the kinds that `figures.text` takes. A row may lack some."""
    formats: dict[str, str] = field(default_factory=dict)
    """Python's format for each column's numbers, where it is not `.1f`."""
    details: list[str] = field(default_factory=list)
    """The columns that the page leaves out."""
    missed: list[str] = field(default_factory=list)
    """The targets that were not met."""

    def cells(self, with_details: bool = True) -> list[dict[str, str]]:
        keys = dict.fromkeys(key for row in self.rows for key in row if with_details or key not in self.details)
        return [{key: text(row.get(key), self.formats.get(key, ".1f")) for key in keys} for row in self.rows]


@dataclass(frozen=True, kw_only=True)
class Result:
    """A table, and where it came from."""

    command: str
    """The script in benchmarks/ that measures it, with its arguments."""
    commit: str
    processor: str
    carried_over: bool = False
    """Whether the figures were copied from an earlier page. `commit` then lists those that first published them."""
    note: str = ""
    """A caveat on this measurement alone, which the next one drops."""
    table: Table

    @classmethod
    def read(cls, name: str) -> "Result":
        file = RESULTS / f"{name}.json"
        try:
            record = json.loads(file.read_bytes())
            return cls(**record | {"table": Table(**record["table"])})
        except FileNotFoundError:
            raise EtudeError(f"There is no result in {file}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise EtudeError(f"{file} does not hold a result: {error!r}.") from None

    def write(self, file: Path) -> None:
        write_text(file, json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n")

    def caption(self) -> str:
        origin = "carried over from" if self.carried_over else "measured at"
        return f"*`{self.command}` on {self.processor}, {origin} {self.commit}.* {self.note}".strip()

    def for_terminal(self) -> str:
        missed = [f"Missed: {'; '.join(self.table.missed)}."] if self.table.missed else []
        return "\n\n".join([text_table(self.table.cells()), self.caption(), *missed])

    def for_page(self) -> str:
        cells = self.table.cells(with_details=False)
        head, *body = (f"| {' | '.join(line)} |" for line in (cells[0], *(row.values() for row in cells)))
        return "\n".join([head, "|---" * len(cells[0]) + "|", *body, "", self.caption()])


def filled_page() -> str:
    """The page, with each marked table as its result now has it."""
    return MARKED_TABLE.sub(
        lambda found: f"<!--table:{found[1]}-->\n\n{Result.read(found[1]).for_page()}\n<!--end-->",
        PAGE.read_text(encoding="utf-8"),
    )


def write_page() -> None:
    write_text(PAGE, filled_page())


def commit() -> str:
    """The last commit that changed the code, with a digest of any edits that have been made since."""
    last, edits = _git("log", "-1", "--format=%h", "--", *CODE), _git("diff", "HEAD", "--", *CODE)
    return (last or "unknown") + (f"-edited-{digest(edits)}" if edits else "")


def digest(content: str) -> str:
    return xxhash.xxh32_hexdigest(content.encode())


def processor() -> str:
    """Its name and family, since a virtual machine may give several generations one name."""
    file = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(model name|cpu family)\s*: (.+)", file.read_text() if file.exists() else "", re.M))
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return facts.get("model name", platform.machine()) + family


def _git(*words: str) -> str:
    """What git prints, or nothing outside a repository or without git."""
    try:
        return subprocess.run(
            ["git", *words], cwd=ROOT, capture_output=True, text=True, errors="replace"
        ).stdout.strip()
    except FileNotFoundError:
        return ""
