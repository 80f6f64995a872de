import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import BIN
from tests.support.services import close_to
from tests.support.models import EXAMPLES, QUESTIONS, SENTIMENT


def test_question_answering(serve):
    server = serve(QUESTIONS, "--code", EXAMPLES / "question-answering/code", "--workers", 1)
    asked = {"question": "Who keeps the bees?", "context": "The bees are kept by the baker, behind the mill."}
    assert server.invoke({"inputs": asked}).json() == "the baker"


def test_postprocess_only(serve):
    server = serve(SENTIMENT, "--code", EXAMPLES / "postprocess-only/code", "--workers", 1)
    assert server.invoke({"inputs": ["Superb.", "Dreadful.", ""]}).json() == ["positive", "negative", "unsure"]


def test_fixed_shape(serve, traced):
    server, original = serve(traced[0], "--workers", 1), traced[1]
    inputs = [{"text": f"Text {n}.", "text_pair": "More. " * 40 * n} for n in range(1, 9)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda one: server.invoke({"inputs": one}).json(), inputs))
    assert answers == close_to(original(inputs, truncation=True, max_length=128))


def test_deploying_with_commands():
    environ = os.environ | {"ROLE": "Hosting", "IMAGE": "image:1", "PATH": f"{BIN}:{os.environ['PATH']}"}
    command = [EXAMPLES / "deploy/with_commands.sh", "--dry-run"]
    calls = subprocess.run(command, env=environ, capture_output=True, text=True, check=True).stdout
    assert all(call in calls for call in ("s3.upload_file", "sagemaker.create_endpoint ", '"MaxCapacity": 4'))
