"""The files that a user's code names and reads while it is called, such as a list of words."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

from etude.utils.files import checksum
from etude.utils.fingerprints.bytecode import constants

FILE_NAME = re.compile(r"[^\n\0]{1,250}\.\w{1,8}")
# A key may be rotated, and code has a fingerprint that ignores its layout.
NO_CONTENT = re.compile(r"(?i)(\b|_)(key|token|secret|password|cred)[^/]*$|\.(env|pem|pyc?|log|db|sqlite3?)$")
WRITES = {"write", "write_text", "write_bytes", "writelines", "dump", "save", "savez", "to_csv", "writer", "connect"}
WRITES |= {"touch", "unlink", "remove", "w", "wb", "a", "ab", "a+", "w+", "r+"}


class NamedFiles:
    def __init__(self) -> None:
        self._read: dict[str, Path] = {}
        self._written: set[str] = set()

    def note(self, code: CodeType, names: set[str], values: Iterable[Any]) -> None:
        """Record the files that a function names. If it also names a way of writing, they count as its output."""
        texts = {os.fspath(value) for value in (*constants(code), *values) if isinstance(value, str | Path)}
        for text in filter(FILE_NAME.fullmatch, texts):
            file = next(filter(os.path.isfile, [Path(text), Path(code.co_filename).parent / text]), None)
            if file and not NO_CONTENT.search(text):
                self._read[file.name] = file
                self._written.update([file.name] * bool(WRITES & (names | texts)))

    def checksums(self) -> dict[str, str]:
        return {name: checksum(file) for name, file in self._read.items() if name not in self._written}
