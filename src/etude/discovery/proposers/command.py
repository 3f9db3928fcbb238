"""A command that reads the prompt on its standard input, and prints the reply."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import CancelledError
from contextlib import suppress

from etude.clients.retries import Outage, retrying
from etude.config.discovery import Proposer
from etude.discovery.proposers.types import MAX_REPLY_BYTES, RESUMES, Reply, Request
from etude.errors import EtudeError
from etude.utils.console import note
from etude.utils.secrets import scrubbed
from etude.utils.secrets.variables import NETWORK, child_variables, split_command


class Command:
    def __init__(self, settings: Proposer) -> None:
        try:
            assigned, self._words = split_command(settings.command or "")
        except ValueError as error:
            raise EtudeError(f"Cannot read proposer.command: {str(error).lower()}.") from None
        if not shutil.which(self._words[0]):
            raise EtudeError(f"proposer.command starts with '{self._words[0]}', which is not a program that can run.")
        self._variables = child_variables(*NETWORK, *settings.variables) | assigned
        self._seconds, self._retries = settings.timeout, settings.retries
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False
        self.origin = f"the command {os.path.basename(self._words[0])}"

    def propose(self, request: Request) -> Reply:
        try:
            return retrying(self._retries, lambda outage: note(f"No reply: {outage}. Trying again."))(
                self._run, request
            )
        except Outage as outage:
            raise EtudeError(f"No reply: {outage}. {RESUMES}") from None

    def close(self) -> None:
        self._closed = True
        for process in list(self._running):
            _kill(process)

    def _run(self, request: Request) -> Reply:
        with tempfile.TemporaryFile() as prompt:
            prompt.write(request.prompt.encode(errors="replace"))
            prompt.seek(0)
            process = subprocess.Popen(
                self._words, stdin=prompt, stdout=subprocess.PIPE, env=self._variables, start_new_session=True
            )
        self._running.add(process)
        timer = threading.Timer(0 if self._closed else self._seconds, _kill, [process])
        timer.daemon = True
        with process:
            try:
                timer.start()
                assert process.stdout
                reply = process.stdout.read(MAX_REPLY_BYTES + 1)
                status = 0 if len(reply) > MAX_REPLY_BYTES else process.wait()
            finally:
                timer.cancel()
                self._running.discard(process)
                _kill(process)
        if self._closed:
            raise CancelledError
        if status == -signal.SIGKILL:
            raise Outage(f"{self.origin} was killed, or took over proposer.timeout, {self._seconds:g} seconds")
        if status:
            raise Outage(
                f"{self.origin} ended with status {status}; it gets only the keys that proposer.variables names"
            )
        return request.answered(scrubbed(reply.decode("utf-8-sig", errors="replace")))


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
