"""The routes of `etude serve`."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from etude.envs.agents.api import COMPLETIONS, models_at, within_limit
from etude.envs.agents.chat import Refusal, Request
from etude.envs.agents.responses import Events, Response, answered, refused
from etude.errors import EtudeError, brief
from etude.serving.access import check_client
from etude.serving.batcher import Batcher
from etude.serving.generation import Generation
from etude.serving.model import ServedModel
from etude.serving.requests import SampledBody
from etude.utils.console import note

# So many requests are read at once. Each may hold a large image's pixels.
READERS = 4


class ServingApi:
    """Answers OpenAI's chat API from a model, whose engines the batcher runs."""

    def __init__(self, model: ServedModel, batcher: Batcher, key: str) -> None:
        self._model, self._batcher, self._key = model, batcher, key
        self._readers = ThreadPoolExecutor(READERS)

    async def respond(self, path: str, headers: Mapping[str, str], body: bytes) -> Response | AsyncIterator[str]:
        try:
            check_client(headers, self._key)
            if path != COMPLETIONS:
                return models_at(path, list(self._model.players))
            generation = await asyncio.wrap_future(self._readers.submit(self._read, within_limit(body)))
            if generation.request.body.stream:
                return self._events(generation)
            self._batcher.submit(generation)
            return answered(generation.request.body, await asyncio.wrap_future(generation.request.answer))
        except Exception as error:
            return refused(_as_refusal(error))

    def _read(self, body: bytes) -> Generation:
        request = Request.parse(body, SampledBody)
        request.body.model = request.body.model or next(iter(self._model.players))
        return self._model.begin(request)

    async def _events(self, generation: Generation) -> AsyncIterator[str]:
        """The reply's events. It is sampled only while they are being read."""
        events, answer = Events(generation.request.body), generation.request.answer
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(piece: str | None) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        generation.stream_to(put)
        answer.add_done_callback(lambda _: put(None))
        try:
            self._batcher.submit(generation)
            yield events.opening()
            while (piece := await pieces.get()) is not None:
                yield events.text(piece)
            yield events.closing(replace(answer.result(), content=""))
        except Exception as error:
            yield events.failure(_as_refusal(error))
        finally:
            answer.cancel()

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EtudeError):
        return Refusal(str(error))
    note(message := f"A request failed ({brief(error)}).")
    return Refusal(message, 500, "server_error")
