"""Reading a reply: a whole program or edits to an earlier one, and the lesson that it draws."""

import re

from etude.discovery.programs import Rejected, source_in

FORMAT = """\
<<<<<<< SEARCH
lines of the parent, copied exactly
=======
what takes their place
>>>>>>> REPLACE"""
MARKER = re.compile(r"^[ \t]*(<{5,9} ?SEARCH|={5,9}|>{5,9} ?REPLACE)[ \t]*(?:\n|\Z)", re.M)
LESSON = re.compile(r"^[ *_#>-]{0,8}Lesson[*_]{0,2}:[ *_]{0,4}(.{1,600})", re.M | re.I)
MAX_EDITS = 100


def _answer(reply: str) -> str:
    return reply.rpartition("</think>")[2].replace("\r\n", "\n")


def lesson_in(reply: str) -> str:
    found = LESSON.search(_answer(reply))
    return found[1].strip() if found else ""


def _edits_in(reply: str) -> list[tuple[str, str]]:
    """The text to find, and the text to put in its place, for each edit."""
    parts = MARKER.split(_answer(reply))
    markers, texts = "".join(marker[0] for marker in parts[1::2]), parts[2::2]
    edits = [(texts[found.start()], texts[found.start() + 1]) for found in re.finditer("<=>", markers)]
    if len(edits) != markers.count("<") or len(edits) > MAX_EDITS:
        raise Rejected(f"Its edits cannot be read. Give at most {MAX_EDITS}, each in the form:\n{FORMAT}")
    return edits


def program_in(reply: str, earlier: str, mode: str) -> str:
    """The source that a reply gives: `earlier` with the reply's edits, or else its own block of code."""
    if not (edits := _edits_in(reply)):
        return source_in(reply, mode)
    source = earlier.rstrip("\n") + "\n"
    for old, new in edits:
        # Part of a line will do, if the whole line was not copied.
        old, new = (old, new) if old in source else (old.strip(), new.strip())
        if not old.strip() or (count := source.count(old)) == 0:
            raise Rejected(f"The program that it edits has no such text:\n{old:.500}")
        if count > 1:
            raise Rejected(f"The program that it edits has this text {count} times. Quote more lines:\n{old:.500}")
        source = source.replace(old, new)
    return source
