"""A new task is one module: a copy of the package with one more file infers, checks, serves and describes it."""

import json
import shutil
from pathlib import Path

import sagemaker_hf_inference
from tests.support.servers import Server

MODULE = """
from typing import Annotated

import msgspec

from sagemaker_hf_inference.core.schemas import TEXTS, TaskSchema, record
from sagemaker_hf_inference.tasks.base import Prediction, Task
from sagemaker_hf_inference.tasks.spec import TaskSpec


class Parameters(msgspec.Struct):
    times: Annotated[int, msgspec.Meta(ge=1, le=5)] = 1


class Cheering(Task):
    def answer(self, call):
        return Prediction({"cheer": self.text(call.inputs) + self.model * call.parameters.get("times", 1)})


def load(source):
    return Cheering(source.task, (source.folder / "mark.txt").read_text(), source.settings, SPEC.fields)


SPEC = TaskSpec(
    "cheering",
    TaskSchema(TEXTS, record(cheer=str), "Hooray"),
    parameters=Parameters,
    architectures="ForCheering",
    load=load,
)
"""


def test_a_new_task_is_one_module(tmp_path):
    package, model = tmp_path / "src/sagemaker_hf_inference", tmp_path / "model"
    shutil.copytree(Path(sagemaker_hf_inference.__file__).parent, package)
    (package / "tasks/cheering.py").write_text(MODULE)
    model.mkdir()
    (model / "config.json").write_text(json.dumps({"architectures": ["ToyForCheering"]}))
    (model / "mark.txt").write_text("!")

    with Server(model, "--workers", "1", PYTHONPATH=package.parent) as server:
        assert server.invoke({"inputs": "Hooray", "parameters": {"times": 3}}).json() == {"cheer": "Hooray!!!"}
        for parameters, advice in [
            ({"times": 6}, "a whole number from 1 to 5"),
            ({"time": 2}, "Correct it to 'times'"),
        ]:
            refused = server.invoke({"inputs": "Hooray", "parameters": parameters})
            assert (refused.status_code, advice in refused.json()["message"]) == (400, True)
        operation = server.client.get("/openapi.json").json()["paths"]["/invocations"]["post"]

    body = operation["requestBody"]["content"]["application/json"]
    assert (operation["summary"], body["example"]) == ("cheering", {"inputs": "Hooray"})
    assert body["schema"]["properties"]["parameters"]["properties"]["times"]["maximum"] == 5
    assert "cheer" in operation["responses"]["200"]["content"]["application/json"]["schema"]["anyOf"][0]["properties"]
