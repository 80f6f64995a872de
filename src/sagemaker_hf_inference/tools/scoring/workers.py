"""A model in the server's own workers, for plain synchronous code. A worker that dies is replaced, and loses no row."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue

from anyio.from_thread import BlockingPortal, start_blocking_portal

from sagemaker_hf_inference.core.messages import Request, Response, message_in
from sagemaker_hf_inference.core.settings import MIB, Settings
from sagemaker_hf_inference.server.models.deployer import Tune
from sagemaker_hf_inference.server.models.served_model import WORKER_DIED, ServedModel
from sagemaker_hf_inference.tools.local_model import local_model
from sagemaker_hf_inference.tools.scoring.journal import Outcome

_CHUNKS_UNDER_WAY = 3  # so that the workers have the next while we write the last
_CHUNK_BYTES = 32 * MIB

_Chunk = list[Request | Outcome]


class Workers:
    def __init__(self, model: ServedModel, portal: BlockingPortal) -> None:
        assert model.description
        self.files, self.description = model.current.version.files, model.description
        self._model, self._portal = model, portal

    def outcomes(self, requests: Iterable[Request | Outcome]) -> Iterator[Outcome]:
        """In order. An outcome among the requests, as for a file that cannot be read, just keeps its place."""
        sent: deque[tuple[_Chunk, SimpleQueue[Response | None], Future[None]]] = deque()

        def oldest() -> Iterator[Outcome]:
            chunk, responses, task = sent[0]
            for one in chunk:
                if isinstance(one, Outcome):
                    yield one
                elif response := responses.get():
                    yield Outcome.of(response)
                else:
                    task.result()  # which raises
            sent.popleft()

        try:
            for chunk in self._chunks(requests):
                responses = SimpleQueue[Response | None]()
                sent.append((chunk, responses, self._portal.start_task_soon(self._answer, chunk, responses)))
                if len(sent) == _CHUNKS_UNDER_WAY:
                    yield from oldest()
            while sent:
                yield from oldest()
        finally:
            for *_, task in sent:
                task.cancel()

    def _chunks(self, requests: Iterable[Request | Outcome]) -> Iterator[_Chunk]:
        chunk: _Chunk = []
        size = 0
        for one in requests:
            chunk.append(one)
            size += len(one.body) if isinstance(one, Request) else 0
            if len(chunk) >= self._model.at_once or size >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
        yield chunk

    async def _answer(self, chunk: _Chunk, responses: "SimpleQueue[Response | None]") -> None:
        requests = [one for one in chunk if isinstance(one, Request)]
        in_turn = iter(requests)
        try:
            async for response in self._model.answer_all(requests):
                request = next(in_turn)
                # A server blames the request that was alone in a worker. Here no caller could send it again.
                if response.status == 500 and message_in(response.body) == WORKER_DIED:
                    (response,) = [again async for again in self._model.answer_all([request])]
                responses.put(response)
        finally:
            responses.put(None)


@contextmanager
def started(source: str, settings: Settings, workers: int | None, tune: Tune | None = None) -> Iterator[Workers]:
    """Without `workers`, as many as a server would have. Their front runs in a thread."""
    loading = local_model(source, replace(settings, text_lines=False), workers, tune)
    with (
        start_blocking_portal(backend_options={"use_uvloop": True}) as portal,
        portal.wrap_async_context_manager(loading) as model,
    ):
        yield Workers(model, portal)
