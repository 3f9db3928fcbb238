"""The engine that samples from a vLLM server. It sends token ids, and gets token ids and log-probabilities."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from etude.clients.retries import Refusal
from etude.engines.request import Request, by_prompt, open_requests
from etude.engines.vllm.images import ImagePrompt
from etude.engines.vllm.server import Server
from etude.errors import EtudeError
from etude.images import Image
from etude.images.blank import blank_text
from etude.images.tokens import images_of
from etude.models.packing import shared_length
from etude.models.policy import Policy
from etude.types import Rollout, Row, Sampling
from etude.utils.seeds import derive_seed

COMPLETIONS, GENERATE = "/v1/completions", "/inference/v1/generate"
# vLLM refuses more stop strings. A request still ends at any of its own, whatever the server goes on to sample.
MAX_STOP_TEXTS = 4

Sampled = tuple[list[tuple[int, float]], str | None]
"""A reply's tokens with their log-probabilities, and the reason that it ended."""


class OtherTokens(Refusal):
    """The server sampled from other tokens than the trainer's, so the reply cannot be trained on."""


class VllmEngine:
    """An engine that sends a request for each rollout, with its own seed. The server's prefix cache shares prompts."""

    def __init__(self, server: Server, name: str, policy: Policy) -> None:
        self._server = server
        self._name = name
        self._policy = policy
        self._version = 0
        self._blank: ImagePrompt | None = None
        """The probe, once there have been images. It is made here, since a tokenizer is not for many threads."""

    def sync(self, version: int) -> None:
        self._version = version
        self._server.publish(self._name, self._policy, version)

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        opened = open_requests(rollouts, self._policy, sampling, pause_at, self._version)
        requests = [request for request in opened if request.remaining]
        client, with_images = self._server.client, self._image_prompts(requests)

        def extend(request: Request) -> None:
            self._extend(request, with_images.get(request), sampling)

        def probe() -> None:
            params = self._params(requests[0], sampling) | {"max_tokens": 1}
            if with_images:
                self._try_an_image(params)
            else:
                client.request(COMPLETIONS, self._completion_body([0], params))

        for request, outcome in zip(requests, client.each(extend, requests, probe), strict=True):
            if isinstance(outcome, Refusal):
                request.rollout.finish = "stop"
                refused = f"vLLM refused a request ({outcome}). {client.advice(outcome)}"
                request.rollout.refusal = str(outcome) if isinstance(outcome, OtherTokens) else refused

    def _image_prompts(self, requests: list[Request]) -> dict[Request, ImagePrompt]:
        """The prompt of each request that has images. An image is made into a file once."""
        prompts: dict[Request, ImagePrompt] = {}
        prompter, data_url = self._server.prompter, cache(Image.data_url)
        for group in by_prompt(requests) if prompter.sees else []:
            if images_of(prompt := group[0].rollout.prompt):
                prompts |= dict.fromkeys(group, ImagePrompt.of(prompt, prompter, data_url))
        if prompts and not self._blank:
            self._blank = ImagePrompt.of(prompter.encode_text(blank_text()), prompter)
        return prompts

    def _try_an_image(self, params: Row) -> None:
        """Stop the run if the server fails on the plainest prompt with an image, since that is no request's fault."""
        assert self._blank
        try:
            self._generate(self._blank, [], params)
        except OtherTokens as fault:
            raise EtudeError(f"{fault} {self._server.start_it}") from None
        except Refusal as refusal:
            raise EtudeError(f"vLLM refuses every image ({refusal}). {self._server.start_it}") from None

    def _params(self, request: Request, sampling: Sampling) -> Row:
        """The sampling parameters, which both routes name alike."""
        params: Row = {
            "max_tokens": request.remaining,
            # A continuation must not repeat its prefix's draws.
            "seed": derive_seed(request.rollout.seed, len(request.rollout.tokens)) >> 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            # What is left out takes the model's own default.
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "watermarking": False,
            "ignore_eos": True,
            "stop_token_ids": sorted(request.stop_ids),
            "logprobs": 0,
        }
        if request.stop_texts:
            params |= {"stop": list(request.stop_texts[:MAX_STOP_TEXTS]), "skip_special_tokens": False}
        return params

    def _extend(self, request: Request, prompt: ImagePrompt | None, sampling: Sampling) -> None:
        """Ask until the request is done, since a server may end a reply early, at a stop token or its own limit."""
        while not request.done:
            params, tokens = self._params(request, sampling), request.rollout.tokens
            sampled, reason = self._generate(prompt, tokens, params) if prompt else self._complete(request, params)
            for token, logprob in sampled:
                request.append(token, logprob)
            if not request.done and (reason == "abort" or not sampled):
                raise EtudeError(
                    f"vLLM at {self._server.client.url} ended a reply early, with the reason '{reason!s:.40}'. "
                    "Is another run using it?"
                )

    def _completion_body(self, ids: list[int], params: Row) -> Row:
        return {"model": self._server.served[self._name], "prompt": ids, "return_token_ids": True} | params

    def _complete(self, request: Request, params: Row) -> Sampled:
        """Sample after text alone, on the route that every server has."""
        client = self._server.client
        reply = client.parsed(client.request(COMPLETIONS, self._completion_body(request.sequence, params)))
        with self._reading():
            [choice] = reply["choices"]
            return _sampled(choice, choice["logprobs"]["token_logprobs"])

    def _generate(self, prompt: ImagePrompt, tokens: list[int], params: Row) -> Sampled:
        """Sample after a prompt with images, and the `tokens` that its reply has so far."""
        client = self._server.client
        body = {"model": self._server.served[self._name], "token_ids": prompt.collapsed + tokens} | prompt.fields
        reply = client.parsed(client.request(GENERATE, body | {"sampling_params": params, "return_token_ids": True}))
        with self._reading():
            [choice], theirs, ours = reply["choices"], list(reply["prompt_token_ids"]), prompt.expanded + tokens
            sampled = _sampled(choice, [entry["logprob"] for entry in choice["logprobs"]["content"]])
        if theirs == ours:
            return sampled
        fault = (
            f"vLLM made a prompt with images into other tokens than the trainer's processor did: {len(theirs)} against "
            f"{len(ours)}, of which the first {shared_length(theirs, ours)} agree."
        )
        placeholder = self._server.prompter.processor().placeholder
        if theirs.count(placeholder) != ours.count(placeholder):
            raise EtudeError(f"{fault} Its processor must have the trainer's settings. {self._server.start_it}")
        # It may be only this conversation's fault, as when the model has itself written an image's token.
        raise OtherTokens(fault, 200)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError):
            raise EtudeError(
                f"{self._server.client.url} did not return token ids with their log-probabilities. Is it a recent vLLM?"
            ) from None


def _sampled(choice: Row, logprobs: list[float]) -> Sampled:
    pairs = zip(map(int, choice["token_ids"]), map(float, logprobs), strict=True)
    return list(pairs), choice.get("finish_reason")
