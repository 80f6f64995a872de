"""The real front and handler for a task's case, for real clients, without the cost of starting a worker."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema

from sagemaker_hf_inference.testing import Client


def client_for(name, case, folder):
    case.save(folder)
    return Client(folder, task=name.partition(",")[0], engine="torch")


@contextlib.contextmanager
def on_a_socket(client):
    """Gives a URL whose requests `client` answers."""

    class Forwarder(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            response = client.request(
                self.command, self.path, body, headers={"content-type": ""} | self.lower_headers()
            )
            self.send_response(response.status_code)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST

        def lower_headers(self):
            return {name.lower(): value for name, value in self.headers.items()}

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def call_as_described(client, path, body):
    """Send JSON, hold the call and its answer to /openapi.json, and give the answer."""
    document = client.request("GET", "/openapi.json").json()
    operation = document["paths"][path]["post"]

    def validate(value, part):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
        )

    validate(body, operation["requestBody"])
    response = client.request("POST", path, body)
    assert response.status_code == 200, response
    validate(response.json(), operation["responses"]["200"])
    return response.json()
