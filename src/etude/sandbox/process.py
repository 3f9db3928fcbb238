"""A Python process with limits, and with no way to the network or the user's files."""

import marshal
import math
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import IO

from etude.errors import EtudeError
from etude.sandbox import isolation
from etude.utils.console import NoteOnce
from etude.utils.cores import allowed_cores

OUTPUT_BYTES = 8 << 20
ERROR_CHARS = 2000
OVERDUE = "It did not finish within"
VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # Each arena reserves address space, which the memory limit counts.
}

_note_once = NoteOnce()


@cache
def script(name: str) -> str:
    return (files("etude.sandbox.inside") / name).read_text(encoding="utf-8")


@cache
def bytecode(name: str) -> bytes:
    """A script as a .pyc file, compiled once here and not by each of thousands of sandboxes."""
    code = compile(script(name), Path(name).name, "exec", optimize=0)  # `python -O` would drop the tests' assertions.
    return MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


@dataclass(frozen=True)
class Ran:
    """The result of a program that has ended."""

    output: str
    error: str | None
    """Why the program failed, or None if it ended well."""
    stopped: bool = False
    """Whether the program was stopped at the limit on time or output. Then `output` is empty."""


class Process:
    def __init__(self, popen: "subprocess.Popen[bytes]", output: IO[bytes], errors: IO[bytes]) -> None:
        self._popen = popen
        self._output = output
        self._errors = errors
        self._overdue: float | None = None

    def kill(self) -> None:
        if self._popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """End the process if the block takes longer than `seconds`."""

        def expire() -> None:
            self._overdue = seconds
            self.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def finish(self, seconds: float) -> Ran:
        with self.within(seconds):
            status = self._popen.wait()
        if any(os.fstat(file.fileno()).st_size >= OUTPUT_BYTES for file in (self._output, self._errors)):
            return Ran("", f"It printed more than {OUTPUT_BYTES >> 20} MiB.", stopped=True)
        if self._overdue:
            return Ran("", f"{OVERDUE} {self._overdue:g} seconds.", stopped=True)
        output, errors = _text(self._output), _text(self._errors).strip()
        if status == 0:
            return Ran(output, None)
        return Ran(output, errors[-ERROR_CHARS:] or f"It ended with status {status}.")


def _encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="replace")


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


@dataclass(frozen=True)
class Sandbox:
    """The limits under which code that a model wrote is run, and the means to run it."""

    seconds: float = 10.0
    memory_mb: int = 2048
    allow_unisolated: bool = False

    def run(self, code: str, stdin: str = "") -> Ran:
        """Run a Python program to its end."""
        with self.start({"main.py": code}, stdin) as process:
            return process.finish(self.seconds)

    def check(self) -> None:
        """Refuse to go on without isolation, unless the user has allowed that."""
        if (lack := _why_not_isolated()) and not self.allow_unisolated:
            raise EtudeError(
                f"This job runs code that a model wrote, and cannot isolate it: {lack} To run it with access to your "
                "files and network, as in a container that you can throw away, set sandbox.allow_unisolated=true."
            )
        if lack:
            _note_once("sandbox.allow_unisolated is set: code that a model wrote can reach your files and the network.")

    @contextmanager
    def start(
        self,
        sources: Mapping[str, str | bytes],
        stdin: str | bytes = "",
        keep_fds: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
        lasting: bool = False,
    ) -> Iterator[Process]:
        """Run main.py of `sources` until the block ends. A `lasting` process has no limit on its processor time."""
        self.check()
        # The clock is ours. This limit only ends a process that outlives us.
        cpu_seconds = 0 if lasting else math.ceil(self.seconds * allowed_cores()) + 1
        limits = [self.memory_mb << 20, OUTPUT_BYTES, cpu_seconds]
        isolated = not _why_not_isolated()
        with _started(sources, stdin, keep_fds, variables or {}, limits, isolated, isolated and _has_proc()) as process:
            yield process


@contextmanager
def _started(
    sources: Mapping[str, str | bytes],
    stdin: str | bytes,
    keep_fds: Sequence[int],
    variables: Mapping[str, str],
    limits: list[int],
    isolated: bool,
    proc: bool,
) -> Iterator[Process]:
    with ExitStack() as stack:
        job = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-", ignore_cleanup_errors=True)))
        for name, source in {**sources, "launch.pyc": bytecode("launch.py")}.items():
            (job / name).parent.mkdir(exist_ok=True)
            (job / name).write_bytes(_encoded(source))
        # Files, not pipes: the kernel then holds output to the limit on a file's size.
        given, output, errors, rules = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(4))
        given.write(_encoded(stdin))
        given.seek(0)
        command = [isolation.PYTHON, "-S", "-B", "-P", f"{isolation.JOB if isolated else job}/launch.pyc"]
        command += [*map(str, limits), *isolation.package_folders()]
        if isolated:
            rules.write(isolation.system_call_filter())
            rules.seek(0)
            if not proc:
                (job / isolation.INPUT).write_bytes(_encoded(stdin))
            command = [str(shutil.which("bwrap")), *isolation.bubblewrap_options(job, rules.fileno(), proc), *command]
        popen = subprocess.Popen(
            command,
            stdin=given,
            stdout=output,
            stderr=errors,
            cwd=job,
            env=VARIABLES | dict(variables),
            pass_fds=[*keep_fds, rules.fileno()],
            start_new_session=True,
        )
        process = Process(popen, output, errors)
        stack.callback(popen.wait)
        stack.callback(process.kill)
        yield process


@cache
def _why_not_isolated() -> str | None:
    if sys.platform != "linux" or platform.machine() not in isolation.MACHINES:
        return "the sandbox needs Linux on x86-64 or Arm64."
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed. Install it, as with `apt install bubblewrap`."
    error = _start_error(_has_proc())
    return error and f"bubblewrap does not start ({error:.200}). {isolation.remedy(error)}".rstrip()


def _has_proc() -> bool:
    """Whether the sandbox can mount /proc. It cannot where part of the old one is masked, as in a container."""
    return not _start_error(True)


@cache
def _start_error(proc: bool) -> str | None:
    with _started({"main.py": ""}, "", (), {}, [1 << 30, OUTPUT_BYTES, 0], True, proc) as process:
        return process.finish(60).error
