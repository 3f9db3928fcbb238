"""Keeps a vLLM server's weights current. They travel as files, in a folder that both sides can read."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import torch

from etude.clients.retries import Refusal
from etude.engines.vllm.process import ManagedServer
from etude.errors import EtudeError
from etude.models.adapters import adapts_experts
from etude.models.policy import Policy
from etude.models.prompts import Prompter

if TYPE_CHECKING:
    from etude.engines.vllm.client import Client


class Server:
    """A vLLM server as one process sees it. Only the main process sends weights to a server that all share."""

    def __init__(
        self, client: "Client", prompter: Prompter, folder: Path, start_it: str, managed: ManagedServer | None = None
    ) -> None:
        """`prompter` is that of the server's model. `start_it` is a sentence with the command that this run needs."""
        self.prompter = prompter
        self.client = client
        self.start_it = start_it
        self._folder = folder
        self._managed = managed
        self._asleep = False
        self._run = uuid4().hex[:8]
        self._sent = 0
        self.base = ""
        self.served: dict[str, str] = {}
        """The name that each policy's latest weights go by."""

    def connect(self) -> None:
        if self._managed:
            self._managed.wait_until_ready(self.client)
        try:
            self.base = next(card["id"] for card in self.client.get("/v1/models")["data"] if not card.get("parent"))
        except (AttributeError, KeyError, StopIteration, TypeError):
            raise EtudeError(f"{self.client.url} lists no model. Is engine.url a vLLM server's?") from None

    def publish(self, name: str, policy: Policy, version: int) -> None:
        """Save the policy and have the server load it. Every process calls this, since all save a sharded policy."""
        processes = policy.processes
        self._sent += 1
        # A name that was used before, even by another run, could be served from a stale prefix cache.
        label = processes.gather(f"etude-{self._run}-{self._sent}-v{version}")[0]
        place = self._folder / f"{list({**self.served, name: ''}).index(name)}"
        if processes.is_main:
            shutil.rmtree(place, ignore_errors=True)
        policy.save(str(place / label), exact=False)
        processes.gather(None)  # The files are whole.
        earlier, self.served[name] = self.served.get(name), label if policy.has_adapter else self.base
        if self._managed or processes.is_main:
            self._wake()
            try:
                if policy.has_adapter:
                    self._load_adapter(label, place / label, earlier, adapts_experts(policy.model))
                else:
                    self._load_weights(place / label)
            except Refusal as refusal:
                raise EtudeError(f"{refusal} It must be able to read {self._folder}. {self.start_it}") from None
        processes.gather(None)  # Every server has read them.

    def _load_adapter(self, label: str, path: Path, earlier: str | None, has_experts: bool) -> None:
        if earlier:
            self._unload(earlier)
        # In place, so that a retry after a lost answer is no error.
        request = {"lora_name": label, "lora_path": str(path), "load_inplace": True}
        self.client.send("/v1/load_lora_adapter", request | ({"is_3d_lora_weight": True} if has_experts else {}))

    def _load_weights(self, path: Path) -> None:
        # This also clears the cache of encoded images, which a trained vision tower would leave stale.
        self.client.send("/pause?mode=abort&clear_cache=true", {})
        try:
            self.client.send("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})
        finally:
            self.client.send("/resume", {})

    def _unload(self, label: str) -> None:
        with suppress(Refusal):
            self.client.send("/v1/unload_lora_adapter", {"lora_name": label})

    def rest(self) -> None:
        """Put a server of our own to sleep, which frees the GPU's memory until the next `publish`."""
        if self._managed and not self._asleep:
            self.client.send("/sleep?level=1", {})
            self._asleep = True

    def _wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self.client.send("/wake_up", {})
            self._asleep = False

    def close(self, leads: bool) -> None:
        if self._managed:
            self._managed.stop()
        elif leads:
            self.client.timeout, self.client.retries = 5, 0
            with suppress(EtudeError):
                for label in set(self.served.values()) - {self.base}:
                    self._unload(label)
        self.client.close()
        if leads:
            shutil.rmtree(self._folder, ignore_errors=True)
