"""`invoke` on its way to a server."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.commands import Commands


class Echo(BaseHTTPRequestHandler):
    """Answers with the request's target, which is a whole URL only if it came as to a proxy."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(302 if self.path == "/moved" and self.headers["Authorization"] == "Bearer key" else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(self.path.encode())

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"The key is {self.headers['Authorization']}".encode())


@pytest.fixture
def url():
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def commands(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("urllib.request._opener", None)  # which remembers the proxies
    return Commands(tmp_path, monkeypatch, caplog)


def test_it_goes_through_the_proxy_that_the_variables_name(commands, url, capfd):
    commands.run(f"invoke {url} Good", http_proxy=url, no_proxy="", NO_PROXY="")
    assert capfd.readouterr().out == f"{url}/invocations"


def test_a_target_model_is_not_dropped_in_silence(commands, url, capfd):
    assert "leave it out" in commands.refusal(f"invoke {url} Good --target-model one.tar.gz")
    commands.run(f"invoke {url} Good", no_proxy="*")
    assert capfd.readouterr().out == "/invocations"


def test_the_key_does_not_follow_a_redirect(commands, url, capfd):
    commands.run(f"invoke {url}/moved Good", no_proxy="*", SAGEMAKER_HF_API_KEY="key")
    assert capfd.readouterr().out == "The key is None"
