"""Web pages and strange names are refused on every port, and proxies and SageMaker are not."""

import re

import pytest
from starlette.datastructures import Headers

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.http.access import Access
from sagemaker_hf_inference.testing import Client
from tests.support.models import with_script
from tests.support.servers import Server, free_port

SCRIPT = "def load_fn(model_dir): pass\ndef predict_fn(data, model): return data"
OTHER = "https://other.example"


def refusal(headers, on_loopback=True, **flags):
    access = Access(Settings.read({}, **flags), on_loopback=on_loopback)
    return access.refusal(Headers(headers))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return with_script(tmp_path_factory.mktemp("store") / "echo", SCRIPT).parent


def on_three_ports(store, *flags, **environ):
    ports = {"management": free_port(), "metrics": free_port()}
    flags = ["--model-store", store, "--workers", 1, *(f"--{name}-port={port}" for name, port in ports.items()), *flags]
    server = Server(store / "echo", *flags, **environ)
    management, metrics = (f"http://127.0.0.1:{port}" for port in ports.values())
    server.calls = [
        ("POST", f"{server.url}/invocations"),
        *(("GET", f"{server.url}{path}") for path in ("/", "/ping", "/info")),
        ("GET", f"{metrics}/metrics"),
        ("POST", f"{management}/models?url=echo"),
        ("GET", f"{management}/models"),
        ("DELETE", f"{management}/models/echo"),
    ]
    return server


def replies(server, **headers):
    return [server.client.request(method, url, json={}, headers=headers) for method, url in server.calls]


def statuses(server, **headers):
    return {reply.status_code for reply in replies(server, **headers)}


def test_every_port_refuses_and_says_what_lets_the_caller_in(store):
    strangers, flags = [{"Origin": OTHER}, {"Host": "models.example:8443"}], []
    with on_three_ports(store) as server:
        for headers in strangers:
            assert statuses(server, **headers) == {403}
            flags += re.search(r"(--allow-\w+) (\S+)", replies(server, **headers)[0].json()["message"]).groups()
        assert len(server.client.get(server.calls[-2][1]).json()["models"]) == 1
        assert statuses(server) == {200}
    with on_three_ports(store, *flags) as server:
        assert [statuses(server, **headers) for headers in strangers] == [{200}, {200}]
        assert statuses(server, Host="other.example") == statuses(server, Origin="https://third.example") == {403}


def test_allowing_every_page_opens_only_the_serving_port(store):
    with on_three_ports(store, "--allow-origins", "*") as server:
        assert [reply.status_code for reply in replies(server, Origin=OTHER)] == [200] * 4 + [403] * 4


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LOCALHOST.:8080", "127.0.0.1:8080", "[::1]:8080", "10.0.0.7", "[::ffff:127.0.0.1]"),
        *("app.localhost", "host.docker.internal:8080", "upstream", ""),
    ],
)
def test_names_that_no_site_can_have_are_accepted(host):
    assert refusal({"host": host}) is None


@pytest.mark.parametrize(
    "host",
    ["other.example", "other.example.:8080", "localhost.other.example", "127.0.0.1.other.example", "a.xlocalhost"],
)
def test_a_rebound_name_is_refused_whatever_its_page_adds(host):
    own_page = {"origin": f"http://{host}", "x-forwarded-host": "localhost", "x-forwarded-for": "127.0.0.1"}
    assert [refusal({"host": host} | more).status for more in ({}, own_page)] == [403, 403]


def test_any_name_is_accepted_with_a_key_or_on_sagemakers_address_unless_names_are_given():
    public = {"host": "models.example", "authorization": "Bearer k"}
    for where in ({"api_key": "k"}, {"on_loopback": False}):
        assert refusal(public, **where) is None
        assert refusal(public, allow_hosts="a.example", **where).status == 403
    assert [refusal(public, allow_hosts=names) for names in ("a.example, Models.example", "*.example", "*")] == [
        None
    ] * 3
    assert refusal(public, host="models.example") is None
    with pytest.raises(StartupError, match="no scheme or port"):
        refusal(public, allow_hosts="https://models.example")


@pytest.mark.parametrize(
    ("origin", "headers", "is_ours"),
    [
        ("http://localhost:8080", {"host": "localhost:8080"}, True),
        ("https://models.example", {"host": "models.example"}, True),
        ("http://models.example:81", {"host": "models.example"}, True),  # nginx's $host has no port
        ("http://models.example", {"host": "127.0.0.1:8080", "x-forwarded-host": "models.example"}, True),
        ("https://models.example", {"host": "127.0.0.1:8080", "sec-fetch-site": "same-origin"}, True),
        ("http://localhost:3000", {"host": "localhost:8080"}, False),
        ("http://localhost:3000", {"host": "localhost", "sec-fetch-site": "same-site"}, False),
        ("https://models.example.other.example", {"host": "models.example"}, False),
        ("null", {"host": "localhost"}, False),
    ],
)
def test_only_our_own_page_may_call_directly_or_through_a_proxy(origin, headers, is_ours):
    assert (refusal({"origin": origin} | headers, on_loopback=False) is None) == is_ours


def test_a_key_may_end_in_any_letter():
    assert refusal({"authorization": "Bearer " + "voilà".encode().decode("latin-1")}, api_key="voilà") is None


def test_the_testing_client_has_no_address_to_rebind(store):
    with Client(store / "echo") as client:
        assert client.invoke({}, headers={"Host": "models.example"}).status_code == 200
        assert client.invoke({}, headers={"Origin": OTHER}).status_code == 403
