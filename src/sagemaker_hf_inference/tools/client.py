"""Send one request to a model or a server, and copy its answer to standard output."""

import sys
from urllib.parse import urlsplit

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Request, Response, refusal
from sagemaker_hf_inference.core.settings import Settings


def invoke_model(source: str, data: bytes, headers: dict[str, str], settings: Settings) -> None:
    import uvloop

    from sagemaker_hf_inference.server.protocols import openai
    from sagemaker_hf_inference.tools.local_model import local_model

    async def ask() -> None:
        async with local_model(source, settings) as model:
            answer = await openai.invoke(model, Request("invoke", data, headers))
            if not isinstance(answer, Response):
                async for chunk in answer.chunks:
                    write_out(chunk)
            elif answer.status >= 400:
                raise refusal(answer.status, answer.body)
            else:
                write_out(answer.body)

    try:
        uvloop.run(ask())
    except StartupError as error:
        if error.status != 404 or "/" in source:
            raise
        raise StartupError(f"{error} For a SageMaker endpoint of that name, add --endpoint.") from None


def invoke_server(url: str, data: bytes, headers: dict[str, str]) -> None:
    """With urllib, which follows the proxy variables. Our own connection is only for where each call's cost shows."""
    from http.client import HTTPException
    from urllib import request
    from urllib.error import HTTPError

    try:
        with request.urlopen(request.Request(invocations_url(url), data, headers)) as reply:
            while chunk := reply.read1():
                write_out(chunk)
    except HTTPError as error:
        raise refusal(error.code, error.read()) from None
    except (OSError, HTTPException, ValueError) as error:
        raise no_answer(url, getattr(error, "reason", error)) from None


def no_answer(url: str, reason: object) -> StartupError:
    return StartupError(f"{url} did not answer ({reason}). Start a server with `sagemaker-hf serve`.")


def key_header(settings: Settings) -> dict[str, str]:
    return {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}


def invocations_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0  # reading it checks it
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartupError(f"{url} is no valid URL. Give that of a running server, such as http://127.0.0.1:8080.")
    return url if parts.path.strip("/") else url.rstrip("/") + "/invocations"


def write_out(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
