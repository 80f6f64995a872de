"""The page on which to try a model: the files in ../page, which hold no data and so need no key."""

from importlib import resources
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in resources.files("sagemaker_hf_inference.server.http").joinpath("page").iterdir()
    if PurePath(file.name).suffix in _TYPES
}
_HEADERS = {
    # A browser runs only these files, and reaches only this server.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # so that the files of two releases are never mixed
}


async def page_file(http: Request) -> Response:
    file = _FILES[http.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[PurePath(file.name).suffix])


PATHS = frozenset(_FILES)
ROUTES = [Route(path, page_file) for path in _FILES]
