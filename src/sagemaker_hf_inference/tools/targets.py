"""What `bench` and `compare` send requests to: a server, a SageMaker endpoint, or a model that is loaded here."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol
from urllib.parse import urlsplit

from sagemaker_hf_inference.codecs.query import CUSTOM_ATTRIBUTES
from sagemaker_hf_inference.core.errors import AwsError, InferenceError
from sagemaker_hf_inference.core.http_connection import Connection
from sagemaker_hf_inference.core.messages import Request, Response, error_response
from sagemaker_hf_inference.core.settings import Settings

if TYPE_CHECKING:
    from sagemaker_hf_inference.aws.endpoints.invocation import Endpoint
    from sagemaker_hf_inference.server.models.served_model import ServedModel


class Reply(NamedTuple):
    status: int  # 0 if there was none, and then the body says why
    body: bytes
    seconds: float
    has_sampled: bool = False  # which only a model here tells


class Target(Protocol):
    name: str
    precision: str | None  # where it is known

    async def send(self, body: bytes, headers: Mapping[str, str]) -> Reply:
        """The headers' names are in lower case."""


class Server:
    """Keeps as many connections as there have been requests at once."""

    precision: str | None = None

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.name, self._url, self._headers = _without_login(url), url, dict(headers)
        self._path = urlsplit(url)._replace(scheme="", netloc="", fragment="").geturl()
        self._idle: list[Connection] = []

    async def send(self, body: bytes, headers: Mapping[str, str]) -> Reply:
        connection, sent = self._idle.pop() if self._idle else Connection(self._url), time.perf_counter()
        try:
            status, answer = await connection.call("POST", self._path, body, {**self._headers, **headers})
        except OSError as error:
            status, answer = 0, str(error).encode()
        self._idle.append(connection)
        return Reply(status, answer, time.perf_counter() - sent)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _without_login(url: str) -> str:
    return (parts := urlsplit(url))._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


class Deployed:
    precision: str | None = None

    def __init__(self, endpoint: "Endpoint", clients: int) -> None:
        self.name, self._endpoint, self._threads = endpoint.name, endpoint, ThreadPoolExecutor(clients)

    async def send(self, body: bytes, headers: Mapping[str, str]) -> Reply:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._send, body, headers)

    def _send(self, body: bytes, headers: Mapping[str, str]) -> Reply:
        sent = time.perf_counter()
        try:
            status, answer = self._endpoint.send(
                body, headers["content-type"], headers.get("accept", ""), headers.get(CUSTOM_ATTRIBUTES)
            )
        except AwsError as error:
            status, answer = 0, str(error).encode()
        return Reply(status, answer, time.perf_counter() - sent)

    def close(self) -> None:
        self._threads.shutdown(wait=False)


class Local:
    def __init__(self, source: str, model: "ServedModel") -> None:
        engine = model.description.facts.engine if model.description else None
        self.name = f"{source} ({engine.name}, {engine.precision})" if engine and engine.name else source
        self.precision, self._model = (engine and engine.precision) or model.settings.precision, model

    @classmethod
    @asynccontextmanager
    async def loaded(cls, source: str, settings: Settings) -> AsyncIterator["Local"]:
        from sagemaker_hf_inference.tools.local_model import local_model

        async with local_model(source, settings) as model:
            yield cls(source, model)

    async def send(self, body: bytes, headers: Mapping[str, str]) -> Reply:
        from sagemaker_hf_inference.server.protocols import invocations

        sent = time.perf_counter()
        try:
            answer = await invocations.invoke(self._model, Request("compare", body, dict(headers)))
            if not isinstance(answer, Response):
                answer = Response(answer.head.status, b"".join([chunk async for chunk in answer.chunks]))
        except InferenceError as error:
            answer = error_response(error)
        return Reply(answer.status, answer.body, time.perf_counter() - sent, answer.usage.generation.has_sampled)
