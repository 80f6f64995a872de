"""A bare HTTP client for the two places where a general one's millisecond for each call would show."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

import httptools

_BUFFER = 2**20


class Connection:
    """A keep-alive connection to a Unix socket or to the server in a URL, for one call at a time."""

    def __init__(self, address: Path | str) -> None:
        self._address, self._url = address, urlsplit("//localhost" if isinstance(address, Path) else address)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._parts: list[bytes] = []
        self._is_complete = self._is_kept_alive = False

    async def call(
        self, method: str, target: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        fields = {"Host": self._url.netloc.rpartition("@")[2], "Content-Length": str(len(body)), **(headers or {})}
        lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        head = "\r\n".join(lines) + "\r\n\r\n"
        self._is_complete = self._is_kept_alive = False
        self._parser = httptools.HttpResponseParser(self)
        try:
            reader, writer = await self._connect()
            writer.writelines([head.encode(), body])
            while not self._is_complete:
                if not (data := await reader.read(_BUFFER)):
                    raise ConnectionError("the server closed the connection")
                self._parser.feed_data(data)
            return self._parser.get_status_code(), b"".join(self._parts)
        except httptools.HttpParserError:
            raise ConnectionError("the answer is not HTTP") from None
        finally:
            self._parts = []
            if not self._is_kept_alive:
                self.close()

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._streams and not self._streams[0].at_eof():
            return self._streams
        self.close()
        if isinstance(self._address, Path):
            self._streams = await asyncio.open_unix_connection(self._address, limit=_BUFFER)
        else:
            tls, port = (True, self._url.port or 443) if self._url.scheme == "https" else (None, self._url.port or 80)
            self._streams = await asyncio.open_connection(self._url.hostname, port, ssl=tls, limit=_BUFFER)
        return self._streams

    # httptools calls the next two as it parses.

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        self._is_complete, self._is_kept_alive = True, self._parser.should_keep_alive()
