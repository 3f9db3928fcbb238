"""A llama.cpp server of our own, and the engine that samples a GGUF export from it for its check."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etude.clients.connections import Connections
from etude.clients.retries import Outage, Refusal
from etude.engines.request import Request, open_requests
from etude.engines.vllm.process import KEEPER, becomes_healthy
from etude.errors import EtudeError
from etude.exporting.chat_template import adds_start_token
from etude.exporting.llama_cpp import MODEL_FILE, NEEDED, PROJECTOR_FILE, SERVER, find_tool, last_error
from etude.images.tokens import images_of
from etude.models.policy import Policy
from etude.models.prompts import Prompter
from etude.types import Messages, Rollout, Row, Sampling
from etude.utils.secrets.variables import child_variables

SLOTS = 4
REQUEST_SECONDS = 1800


class LlamaServer:
    """A llama-server process on a socket in a private folder. It ends when it is closed, or when this process does."""

    def __init__(self, folder: Path) -> None:
        program, socket = find_tool(SERVER), os.path.join(tempfile.mkdtemp(prefix="etude-"), "llama.sock")
        flags: Row = {"--threads": torch.get_num_threads(), "--parallel": SLOTS, "--cache-ram": 0}
        files = {"--model": folder / MODEL_FILE, "--mmproj": folder / PROJECTOR_FILE}
        flags |= {flag: file for flag, file in files.items() if file.exists()}
        words = [program, *(word for pair in flags.items() for word in pair), "--kv-unified", "--host", socket]
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._keeper: Any = subprocess.Popen(
            [sys.executable, "-c", KEEPER, *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=child_variables(*NEEDED),
            start_new_session=True,
        )
        self._connections = Connections("http://localhost", "llama.cpp", "", socket)

    def wait_until_ready(self) -> None:
        if becomes_healthy(self._keeper, self._connections, REQUEST_SECONDS, pause=0.1):
            return
        self._log.seek(0)
        raise EtudeError(
            f"{SERVER} cannot load the export ({last_error(self._log.read())}). Is it older than the model?"
        )

    def request(self, path: str, body: Row | None) -> Any:
        try:
            return json.loads(self._connections.request(path, body, REQUEST_SECONDS))
        except (Outage, Refusal) as error:
            raise EtudeError(f"{SERVER} failed on the export ({error}).") from None

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return list(self.request("/tokenize", {"content": text, "add_special": add_special})["tokens"])

    def chat_prompt(self, messages: Messages) -> list[int]:
        """The tokens that the server's chat API would give the model."""
        return self.tokenize(self.request("/apply-template", {"messages": messages})["prompt"], add_special=True)

    def close(self) -> None:
        self._connections.close()
        self._keeper.stdin.close()
        self._keeper.wait()
        self._log.close()


class LlamaEngine:
    """An engine that samples as llama.cpp does for its users: with its own tokenizer and its own stop tokens."""

    def __init__(self, server: LlamaServer, policy: Policy, prompter: Prompter) -> None:
        self._server, self._policy, self._prompter = server, policy, prompter

    def sync(self, version: int) -> None:
        """The file's weights never change."""

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        requests = open_requests(rollouts, self._policy, sampling, None, 0)
        pool = ThreadPoolExecutor(SLOTS)
        try:
            replies = pool.map(
                partial(self._server.request, "/completion"), [self._body(r, sampling) for r in requests]
            )
            for request, reply in zip(requests, replies, strict=True):
                request.stop_ids = frozenset(reply["tokens"][-1:] if reply["stop_type"] == "eos" else ())
                for token in reply["tokens"]:
                    request.append(token, 0.0)
                request.rollout.finish = request.rollout.finish or "length"
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _body(self, request: Request, sampling: Sampling) -> Row:
        return {
            "prompt": self._prompt(request.sequence),
            "n_predict": request.remaining,
            "seed": request.rollout.seed % 2**31,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "stop": list(request.stop_texts),
            "return_tokens": True,
        }

    def _prompt(self, tokens: list[int]) -> list[int] | Row:
        prompter = self._prompter
        text = prompter.verbatim(tokens)
        if not (images := images_of(tokens)):
            # Some tokens, such as those of earlier replies, may not be the ones that their text gives.
            return self._server.tokenize(text) if prompter.encode_text(text) == tokens else tokens
        marker = self._server.request("/props", None).get("media_marker", "<__media__>")
        for image in images:
            text = text.replace(prompter.processor().expanded(str(image)), marker, 1)
        start = prompter.tokenizer.bos_token if adds_start_token(prompter.tokenizer) else ""  # The server adds it too.
        data = [image.data_url().partition(",")[2] for image in images]
        return {"prompt_string": text.removeprefix(start), "multimodal_data": data}
