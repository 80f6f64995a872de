"""A server's life, top to bottom: listen, load, serve and reload until a signal or a failure, drain, clean up."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import uvicorn
from starlette.types import ASGIApp

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import snapshot
from sagemaker_hf_inference.server.http.access import Access
from sagemaker_hf_inference.server.http.app import create_app
from sagemaker_hf_inference.server.http.connection import LimitedConnection
from sagemaker_hf_inference.server.http.uploads import Uploads
from sagemaker_hf_inference.server.models.deployer import in_thread
from sagemaker_hf_inference.server.models.registry import Registry, open_registry
from sagemaker_hf_inference.server.models.served_model import Version
from sagemaker_hf_inference.server.models.specs import ModelSpec
from sagemaker_hf_inference.server.routes import Api
from sagemaker_hf_inference.server.telemetry import open_exporter

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 26  # SageMaker kills the container 30 s after SIGTERM
_LAST_REPLIES_SECONDS = _LAST_SPANS_SECONDS = 1
_KEEP_ALIVE_SECONDS = 620  # longer than load balancers keep a connection, so that they close it first
# Polled, since a file's events do not reach a container from its host's disk, nor from a network's.
_POLL_SECONDS = 0.4


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        connection: Any = partial(LimitedConnection, settings)
        config = uvicorn.Config(
            app, http=connection, ws="none", lifespan="off", log_config=None, log_level="warning", access_log=False,
            server_header=False, proxy_headers=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )  # fmt: skip
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(models: Sequence[ModelSpec], settings: Settings, host: str, *, on_sagemaker: bool = False) -> None:
    """Serve until SIGTERM or SIGINT. Raises StartupError if a model cannot be served, at first or later."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    reload_is_asked = asyncio.Event()
    _on_hang_up(reload_is_asked.set, partial(signals.put_nowait, signal.SIGHUP))

    with contextlib.ExitStack() as sockets:
        # Before the model, so that a port which is taken shows at once.
        needs_key = settings.multi_model and not (settings.api_key or on_sagemaker)
        main = [sockets.enter_context(_listen(host, port, "port", needs_key=needs_key)) for port in settings.port]
        others = []
        if port := settings.management_port:
            listener = _listen(settings.management_host, port, "management-port", needs_key=not settings.api_key)
            others.append(([sockets.enter_context(listener)], Api.MANAGEMENT))
        if port := settings.metrics_port:
            others.append(([sockets.enter_context(_listen(host, port, "metrics-port"))], Api.METRICS))
        async with open_registry(settings) as registry:
            uploads, spans, servers = Uploads(settings), open_exporter(settings), {}
            for listeners, api in [(main, Api.SERVING), *others]:
                on_loopback = _is_loopback(listeners[0].getsockname())
                access = Access(settings, on_loopback=on_loopback, is_serving_port=listeners is main)
                servers[_HttpServer(create_app(registry, api, access, uploads, spans), settings)] = listeners
            serving = asyncio.create_task(_serve_all(servers))
            holding = asyncio.create_task(
                _load_and_hold(registry, models, _url(host, settings.port[0]), reload_is_asked)
            )
            signalled = asyncio.create_task(signals.get())
            await asyncio.wait([serving, holding, signalled], return_when=asyncio.FIRST_COMPLETED)
            signalled.cancel()

            for server in servers:
                server.should_exit = True
            if not holding.done():
                logger.info("Stopping, once the requests that were accepted have their answers")
                impatient = asyncio.create_task(signals.get())
                await asyncio.wait([serving, impatient], timeout=DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                impatient.cancel()
            registry.refuse_all("The server is stopping. Send the request again.")
            await asyncio.wait([serving], timeout=_LAST_REPLIES_SECONDS)
            serving.cancel()
            holding.cancel()
            if spans:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(in_thread(spans.flush), _LAST_SPANS_SECONDS)
            with contextlib.suppress(asyncio.CancelledError):
                await holding


async def _serve_all(servers: dict[_HttpServer, list[socket.socket]]) -> None:
    await asyncio.gather(*(server.serve(listeners) for server, listeners in servers.items()))


async def _load_and_hold(
    registry: Registry, models: Sequence[ModelSpec], url: str, reload_is_asked: asyncio.Event
) -> None:
    """Load the models and keep them current. Ends only by raising the reason why one cannot be served."""
    registry.expect([model.name for model in models])
    for model in models:  # in turn, as each must see how much memory the others have left
        try:
            await registry.load(model.name, model.source, model.settings)
        except StartupError as error:
            raise StartupError(f"{model.name}: {error}", error.status) if len(models) > 1 else error from None
    await registry.backend.until_started()
    registry.has_started = True
    logger.info("Ready: %s", _how_to_call(registry, url))
    registry.in_background(_reload_when_asked(registry, reload_is_asked))
    if registry.settings.reload:
        registry.in_background(_reload_on_change(registry))
    raise await registry.backend.failure


async def _reload_when_asked(registry: Registry, is_asked: asyncio.Event) -> None:
    """Reload each model in turn whenever `is_asked` is set. Signals during a reload lead to one more."""
    while True:
        await is_asked.wait()
        is_asked.clear()
        for name in list(registry.models):
            await registry.reload(name)


async def _reload_on_change(registry: Registry) -> None:
    """Reload a model once its code has changed and then rested for a moment, as saving takes several writes."""
    last_seen: WeakKeyDictionary[Version, snapshot.Stamps] = WeakKeyDictionary()
    last_tried: WeakKeyDictionary[Version, snapshot.Stamps] = WeakKeyDictionary()  # a failed reload is not repeated
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        for name, model in list(registry.models.items()):
            version = model.current.version
            now = await in_thread(partial(snapshot.code_stamps, version.files))
            before = last_tried.get(version, version.code_stamps)
            if now != before and now == last_seen.get(version):
                logger.info("%s has changed", min(path for path, _ in now.items() ^ before.items()))
                last_tried[version] = now
                await registry.reload(name)
            last_seen[version] = now


def _how_to_call(registry: Registry, url: str) -> str:
    if not registry.own_names:
        return f"{url}, with no model yet"
    route = "/invocations" if registry.main_name else f"/models/NAME/invoke for {', '.join(registry.own_names)}"
    return f"POST {url}{route}, or open {url} in a browser"


def _on_hang_up(reload: Callable[[], None], stop: Callable[[], None]) -> None:
    """Have SIGHUP reload, unless it comes because our terminal has closed."""
    terminals = [number for number in (0, 1, 2) if os.isatty(number)]
    is_detached = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # as by nohup

    def handle() -> None:
        if all(map(os.isatty, terminals)) or is_detached:
            reload()
        else:
            stop()

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, handle)


def _listen(host: str, port: int, flag: str, *, needs_key: bool = False) -> socket.socket:
    """`flag` gave the port. With `needs_key`, it loads models for any caller, and so must stay on loopback."""
    host_setting = _both_names("management-host" if flag == "management-port" else "host")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        if needs_key and not _is_loopback(address):
            raise StartupError(
                f"Whoever reaches {_url(host, port)} could load models and run their scripts. "
                f"Set a key in SAGEMAKER_HF_API_KEY, or set {host_setting} to 127.0.0.1."
            )
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        setting = _both_names(flag) if error.errno in (errno.EADDRINUSE, errno.EACCES) else host_setting
        raise StartupError(f"Cannot listen on {_url(host, port)}: {reason}. Choose another {setting}.") from None


def _both_names(flag: str) -> str:
    """A flag with its variable, as the container's `serve` takes no flags."""
    return f"--{flag} (SAGEMAKER_HF_{flag.upper().replace('-', '_')})"


def _is_loopback(address: tuple[Any, ...]) -> bool:
    return ipaddress.ip_address(address[0]).is_loopback


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
