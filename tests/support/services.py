"""A HandlerService in the tests' own process."""

import contextlib
import json
import os
import sys
from pathlib import Path

from msgspec.structs import replace

from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler import acceleration, loading
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.scheduler import Scheduler
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.models.named_adapters import fetch_with_adapters


def request(body, content_type="application/json", **headers):
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    return Request("id", body, {"content-type": content_type} | {k.replace("_", "-"): v for k, v in headers.items()})


class Service(HandlerService):
    def handle(self, requests):
        """Whole answers to a batch."""
        scheduler, responses = Scheduler(self), {}
        scheduler.submit({number: replace(one, wants_whole=True) for number, one in enumerate(requests)})
        while len(scheduler):
            responses |= {event.number: event.response for event in scheduler.step()}
        return [responses[number] for number in range(len(requests))]

    def send(self, *arguments, **headers):
        return self.handle([request(*arguments, **headers)])[0]

    def ask(self, inputs, **parameters):
        response = self.send({"inputs": inputs, "parameters": parameters})
        assert response.status == 200, response.body
        return json.loads(response.body)

    def refusal(self, inputs, **parameters):
        response = self.send({"inputs": inputs, "parameters": parameters})
        assert response.status == 400, response.body
        return json.loads(response.body)["message"]

    @property
    def pipeline(self):
        return self.task.model


def load_service(folder, has_gpu=False, **environ):
    settings = Settings.read(os.environ | environ)
    model = fetch_with_adapters(str(folder), settings, Path(settings.cache))
    options = acceleration.options_for(settings, 1, None, Path(model.folder), has_gpu=has_gpu)
    context = Context("model", {"model_dir": model.folder, "gpu_id": 0 if has_gpu else None})
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        return Service(loading.load(model, settings, options, context), settings, context)


@contextlib.contextmanager
def loader(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "path_hooks", list(sys.path_hooks))
    monkeypatch.setattr(acceleration, "current", None)
    yield load_service
    for name, module in list(sys.modules.items()):
        if "pytest-of-" in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


def close_to(expected, tolerance=1e-3):
    """`expected`, with every float in it compared approximately."""
    import pytest

    if hasattr(expected, "tolist"):
        expected = expected.tolist()
    if isinstance(expected, dict):
        return {key: close_to(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list | tuple):
        return [close_to(value, tolerance) for value in expected]
    return pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected
