"""Who may call, on every port and route: the checks of a request's Host, Origin and key."""

import hmac
import ipaddress
import re
from fnmatch import fnmatchcase

from starlette.datastructures import Headers

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings

_RESERVED_DOMAINS = (".localhost", ".internal")
_PORT = re.compile(r":\d*$")


class Access:
    """The rules for one port."""

    def __init__(self, settings: Settings, *, on_loopback: bool = False, is_serving_port: bool = True) -> None:
        self._key = settings.api_key
        self._hosts = (*(settings.allow_hosts or ()), (settings.host or "").lower(), settings.management_host.lower())
        # A page has no key. And on another address, SageMaker or a cluster calls us by names that we cannot know.
        self._checks_host = bool(settings.allow_hosts) or (on_loopback and not self._key)
        # Opening a model to every page does not open its management too.
        self.origins = [one for one in settings.allow_origins or () if is_serving_port or one != "*"]

    def refusal(self, headers: Headers, *, needs_key: bool = True) -> InferenceError | None:
        if self._checks_host and not self._is_our_name(name := _name_in(headers.get("host", ""))):
            return InferenceError(
                f"This server does not answer to the name {name[:260]!r}. If that is your name for it, as behind a "
                f"proxy, start it with --allow-hosts {name[:260]} (SAGEMAKER_HF_ALLOW_HOSTS).",
                403,
            )
        # CORS is not enough: a browser sends a simple POST unasked, and only keeps the answer from the page.
        origin = headers.get("origin", "").lower()
        if origin and not ({origin, "*"} & set(self.origins) or _is_same_origin(origin, headers)):
            return InferenceError(_about_origin(origin[:280]), 403)
        if self._key and needs_key and not _has_key(headers, self._key):
            return InferenceError(
                "This server needs its key, in the header Authorization: Bearer KEY. "
                "`sagemaker-hf invoke` and `bench` take it from SAGEMAKER_HF_API_KEY.",
                401,
            )
        return None

    def _is_our_name(self, name: str) -> bool:
        """Whether a name is the operator's, or one that nobody can register and then point at us (DNS rebinding).

        X-Forwarded-Host and the like prove no proxy: a page can set them on calls to its own name.
        """
        if "." not in name or name.endswith(_RESERVED_DOMAINS) or _is_address(name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._hosts)


def _name_in(host: str) -> str:
    return _PORT.sub("", host).strip("[]").removesuffix(".").lower()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Whether a call is from our own page, also through a proxy that changes Host or drops its port."""
    if site := headers.get("sec-fetch-site"):  # only a browser sets it, and only for HTTPS or loopback
        return site == "same-origin"
    # Another origin's page cannot add X-Forwarded-Host without a preflight, which is refused.
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    own = origin.partition("://")[2]
    return bool(own) and any(host.strip().lower() in (own, _PORT.sub("", own)) for host in hosts)


def _about_origin(origin: str) -> str:
    if "://" not in origin:
        return (
            "A web page with no address, such as a local file, may not call this server. Serve the page from one, "
            "such as http://localhost:3000, and name that in --allow-origins (SAGEMAKER_HF_ALLOW_ORIGINS)."
        )
    return (
        f"A web page at {origin} may not call this server. "
        f"To allow it, start the server with --allow-origins {origin} (SAGEMAKER_HF_ALLOW_ORIGINS)."
    )


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1").strip(), key.encode())
