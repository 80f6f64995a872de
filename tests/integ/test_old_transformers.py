"""A script that pins an old transformers is served by that release, with its answers and our guards."""

import json
import os
import subprocess
import sys

import pytest

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import LocalModel
from tests.support import models
from tests.support.services import close_to

pytestmark = pytest.mark.slow

TEXT, GREEDY = "The ferry was late again.", {"max_new_tokens": 4, "do_sample": False}
# One process for all, as the import takes most of the time. The references come first, before anything is patched.
PROGRAM = f"""
import json, pathlib, sys
import sagemaker_hf_inference
import torch, transformers as library

root, bert, gpt2 = map(pathlib.Path, sys.argv[1:])
torch.manual_seed(0)
small = library.DistilBertConfig(dim=32, n_layers=1, n_heads=2, hidden_dim=32, initializer_range=0.3)
saved = {{
    "classifier": (library.DistilBertForSequenceClassification(small), bert),
    "headless": (library.DistilBertModel(small), bert),
    "writer": (library.GPT2LMHeadModel(library.GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=1)), gpt2),
}}
for name, (model, words) in saved.items():
    model.save_pretrained(root / name)
    library.AutoTokenizer.from_pretrained(words).save_pretrained(root / name)
found = {{
    "version": library.__version__,
    "label": library.pipeline("text-classification", str(root / "classifier"))({TEXT!r}),
    "text": library.pipeline("text-generation", str(root / "writer"))({TEXT!r}, **{GREEDY}),
}}

from sagemaker_hf_inference.core.errors import StartupError
from tests.support.models import with_script
from tests.support.services import load_service

for name, task, parameters in [("classifier", "text-classification", {{}}), ("writer", "text-generation", {GREEDY})]:
    loads = f"import transformers\\ndef model_fn(folder): return transformers.pipeline({{task!r}}, folder)\\n"
    predicts = "def predict_fn(data, model): return model(data['inputs'], **data['parameters'])"
    for script in ("def output_fn(prediction, accept): return prediction", loads, loads + predicts):
        service = load_service(with_script(root / name, script), SAGEMAKER_HF_ENGINE="torch" if loads in script else "")
        found.setdefault(name, []).append(service.ask({TEXT!r}, **parameters))
refused = [{{"max_new_tokens": 10**7}}, {{"custom_generate": "team/code"}}]
found["guards"] = [service.send({{"inputs": "Once", "parameters": one}}).status for one in refused]
try:
    load_service(root / "headless", HF_TASK="text-classification")
except StartupError as error:
    found["headless"] = str(error)
(root / "found.json").write_text(json.dumps(found))
"""


@pytest.mark.parametrize("version", os.environ.get("OLD_TRANSFORMERS", "4.37.2").split())
def test_an_old_release_gives_its_own_answers(tmp_path, version):
    (tmp_path / "code").mkdir()
    (pin := tmp_path / "code/requirements.txt").write_text(f"transformers=={version}")
    packages = with_packages(LocalModel(str(tmp_path), None, str(pin)), Settings(), tmp_path).packages
    paths = os.pathsep.join([packages, str(models.EXAMPLES.parent), os.environ.get("PYTHONPATH", "")])
    words = map(models.from_hub, (models.SENTIMENT, models.GENERATION))
    subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path, *words], env=os.environ | {"PYTHONPATH": paths}, check=True
    )
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["version"] == version
    assert found["classifier"] == close_to([found["label"]] * 3, 1e-4)
    assert found["writer"] == [found["text"]] * 3
    assert found["guards"] == [413, 400]
    assert "would be random: classifier.bias" in found["headless"]
