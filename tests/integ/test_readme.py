"""The README's samples run as written, and the docs' links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import BIN, Server
from tests.support.services import close_to

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
FRAMEWORKS = {"torch", "tensorflow", "transformers", "onnxruntime", "openvino"}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_samples_give_what_they_show(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(blocks("python")[0])
    environ = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    assert len(blocks("console")) == 2
    with Server(re.search(r"scripts/serve (\S+)", blocks("sh")[0])[1]) as server:
        for block in blocks("console"):
            command, shown = block.removeprefix("$ ").replace("localhost:8080", server.url).splitlines()
            printed = subprocess.check_output(command, shell=True, cwd=tmp_path, env=environ)
            assert json.loads(printed) == close_to(json.loads(shown))


def test_the_manuals_test_passes_on_the_readmes_script(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/inference.py").write_text(blocks("python")[0])
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)[1], names := {})
    names["test_a_long_review_is_refused"]()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("cli.main", {*FRAMEWORKS, "numpy", "boto3", "starlette"}),
        ("server.lifecycle", FRAMEWORKS),
        # A worker has yet to set its threads, and to put the packages of requirements.txt first.
        ("workers.process", {*FRAMEWORKS, "numpy", "PIL", "filelock"}),
        ("workers.mms.handler", {*FRAMEWORKS, "numpy", "PIL", "filelock"}),
        ("server.protocols.tei", {*FRAMEWORKS, "numpy"}),  # a helper process imports it while a large body waits
        ("aws.batch_job, sagemaker_hf_inference.aws.endpoints.rollout", FRAMEWORKS),
    ],
)
def test_the_commands_and_the_front_import_no_framework(modules, unwanted):
    code = f"import sys, sagemaker_hf_inference.{modules}; print(*sys.modules)"
    assert not unwanted & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
