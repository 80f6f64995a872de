"""What an error or a warning at start-up advises works when it is followed."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import peft
import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import hub
from sagemaker_hf_inference.models.adapter import Adapter
from sagemaker_hf_inference.models.contents import Selection
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import fetch, fetch_base
from tests.support import models
from tests.support.faulty_folders import FAULTS, edit_json

ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}
ECHO = "def load_fn(folder): pass\ndef predict_fn(data, model): return data['inputs']\n"


def advice(pattern, start):
    """The groups of `pattern` in the error that stops `start`."""
    with pytest.raises(StartupError) as refusal:
        start()
    found = re.search(pattern, str(refusal.value))
    assert found, refusal.value
    return found.groups()


@pytest.mark.parametrize("fault", ["a layer is missing", "another task's head", "weights with no place"])
def test_the_variable_that_allows_faulty_weights(load, tmp_path, fault):
    save, task, _ = FAULTS[fault]
    save(tmp_path)
    start = partial(load, tmp_path, HF_TASK=task, **ON_TORCH)
    name, value = advice(r"set (\w+)=(\w+)\.$", start)
    assert start(**{name: value}).ask("A day.")


def test_a_task_that_cannot_be_told_or_is_misspelt(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path)
    edit_json(tmp_path / "config.json", architectures=None)
    start = partial(load, tmp_path, **ON_TORCH)
    name, example = advice(r"--task or (\w+), for example ([\w-]+)", start)
    guess, again = advice(
        r"Did you mean ([\w-]+)\? Set --task or (\w+)", partial(start, **{name: "text-clasification"})
    )
    assert start(**{name: example}).ask("A day.") == start(**{again: guess}).ask("A day.")


def test_a_pipeline_of_the_models_own_runs_with_trust(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path)
    (tmp_path / "counting.py").write_text(
        "import transformers\n"
        "class Counting(transformers.TextClassificationPipeline):\n"
        "    def postprocess(self, outputs, **options): return outputs['logits'].shape[-1]\n"
    )
    own = {"impl": "counting.Counting", "pt": ["AutoModelForSequenceClassification"], "tf": []}
    edit_json(tmp_path / "config.json", custom_pipelines={"count-labels": own})
    start = partial(load, tmp_path, HF_TASK="count-labels", **ON_TORCH)
    name, value = advice(r"then set (\w+)=(\w+)", start)
    assert start(**{name: value}).ask("A day.") == [2]


def test_a_folder_without_a_model_at_its_top(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path / "checkpoint-5")
    (tmp_path / "notes.txt").touch()
    inner, script = advice(r"such as ([\w-]+), or load it yourself with a load_fn in (\S+)\.$", partial(load, tmp_path))
    assert load(tmp_path / inner, **ON_TORCH).ask("A day.")
    (tmp_path / script).parent.mkdir()
    (tmp_path / script).write_text(ECHO)
    assert load(tmp_path).ask(1) == 1


def test_a_script_under_another_name(load, tmp_path, caplog):
    models.with_script(tmp_path, ECHO, name="serving.py")
    fetch(str(tmp_path), Settings(), tmp_path)
    file, name = re.search(r"code/ has (\S+) but no .* name it in (\w+)", caplog.text).groups()
    assert load(tmp_path, **{name: file}).ask(1) == 1
    start = partial(load, tmp_path, **{name: "other.py"})
    (first,) = advice(r"these folders: ([^,]+),.*Put it in the first", start)
    Path(first, "other.py").write_text(ECHO)
    assert start().ask(1) == 1


def test_a_code_flag_that_names_the_script_and_not_its_folder(load, tmp_path):
    script = models.with_script(tmp_path / "elsewhere", ECHO) / "code/inference.py"
    (model := tmp_path / "model").mkdir()
    advice("must be the folder that holds inference.py", partial(load, model, SAGEMAKER_HF_CODE=str(script)))
    assert load(model, SAGEMAKER_HF_CODE=str(script.parent)).ask(1) == 1


def test_a_script_of_ones_own_in_place_of_a_hub_models(load, tmp_path, monkeypatch):
    theirs = models.with_script(tmp_path / "theirs", "raise SystemExit")
    (theirs / "code/requirements.txt").write_text("theirs")
    monkeypatch.setattr(hub, "download", lambda *_, **__: theirs)
    advice("give a script of your own with --code", partial(load, "team/model"))
    code = str(models.with_script(tmp_path / "ours", ECHO) / "code")
    assert load("team/model", SAGEMAKER_HF_CODE=code).ask(1) == 1
    assert fetch("team/model", Settings(code=code), tmp_path).requirements is None


@pytest.mark.parametrize(
    ("script", "pattern", "mend"),
    [
        (
            ECHO.replace("_fn", ""),
            r"load to (\w+); rename predict to (\w+)",
            "def {0}(a): pass\ndef {1}(a, b): return 1",
        ),
        ("def load_fn(folder): return {}", r"add `(.+)`", "def load_fn(folder): return dict()\n{0} return 1"),
        ("def load_fn(): pass", r"Write it as `(.+?)`", "{0} return lambda inputs: inputs"),
        (ECHO + "async def output_fn(): pass", r"Write it as `(.+?)`", ECHO + "{0} return prediction"),
        (ECHO + "BATCH_HOOKS = 'no'", r"(\w+) in .* must be True or (\w+)", ECHO + "{0} = {1}"),
    ],
    ids=range(5),
)
def test_a_script_that_is_mended_as_its_error_says(load, tmp_path, script, pattern, mend):
    found = advice(pattern, partial(load, models.with_script(tmp_path, script)))
    assert load(models.with_script(tmp_path, mend.format(*found))).ask(1) == 1


def test_the_hook_that_batches_any_model(load, tmp_path):
    why = load(models.with_script(tmp_path, ECHO), SAGEMAKER_HF_BATCH_HOOKS="true").description.mode.advice
    script = ECHO + f"def {re.search(r'write a ([a-z_]+)', why)[1]}(batch, model): return batch"
    assert load(models.with_script(tmp_path, script)).description.mode.batches


@pytest.mark.slow
@pytest.mark.parametrize("place", ["code", "."])
def test_a_package_that_is_listed_where_the_error_says_is_installed(load, tmp_path, place):
    (model := tmp_path / "model/code").mkdir(parents=True)
    (model.parent / place / "inference.py").write_text("import greeting\n" + ECHO)
    (file,) = advice(r"Install greeting, or list its package in (\S+)\.$", partial(load, model.parent))
    (model.parent / file).write_text(f"--no-index\n{models.write_wheel(tmp_path)}")
    found = fetch(str(model.parent), Settings(), tmp_path)
    hasty = Settings.read({"SAGEMAKER_HF_LOAD_TIMEOUT": "0.01"})
    (name,) = advice(r"or raise (\w+)", partial(with_packages, found, hasty, tmp_path))
    assert Path(with_packages(found, Settings.read({name: "300"}), tmp_path).packages, "greeting.py").exists()


def test_what_is_left_out_of_an_archive_can_be_kept_by_the_name_in_the_warning(tmp_path, caplog):
    files = {name: tmp_path / name for name in ("model.safetensors", "checkpoint-5/model.safetensors", "optimizer.pt")}
    (tmp_path / "checkpoint-5").mkdir()
    for path in files.values():
        path.touch()
    assert list(Selection().apply(files)) == ["model.safetensors"]
    names = re.search(r"MB\): (.+)\. `package --include NAME`", caplog.text)[1].split(", ")
    assert Selection(include=names).apply(files) == files


@pytest.fixture
def gated_hub(monkeypatch):
    """A Hub on which a model that is in the cache needs a token, and has only its main revision."""
    folder = models.from_hub(models.SENTIMENT)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            has_token, has_revision = self.headers["Authorization"] == "Bearer hf_ours", "/revision/v" not in self.path
            self.send_response(401 if not has_token else 200 if has_revision else 404)
            self.send_header("X-Error-Code", "GatedRepo" if not has_token else "RevisionNotFound")
            self.end_headers()
            files = [{"rfilename": name} for name in ("config.json", "model.safetensors")]
            self.wfile.write(json.dumps({"id": models.SENTIMENT, "sha": folder.name, "siblings": files}).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(hub, "HfApi", partial(hub.HfApi, f"http://127.0.0.1:{server.server_port}"))
        yield folder
        server.shutdown()


def test_the_token_and_the_revision_of_a_hub_model(gated_hub):
    def download(**variables):
        return hub.download(models.SENTIMENT, Settings.read(variables))

    (token,) = advice(r"and set (\w+)", download)
    (revision,) = advice(r"Correct (\w+)", partial(download, HF_MODEL_REVISION="v9", **{token: "hf_ours"}))
    assert download(**{token: "hf_ours", revision: "main"}) == gated_hub


def test_the_revision_of_an_adapters_base(gated_hub, tmp_path):
    config = {"base_model_name_or_path": models.SENTIMENT, "revision": "v9"}
    settings = Settings(hub_token="hf_ours")
    (field,) = advice(r'Correct "(\w+)" in adapter_config', partial(fetch_base, Adapter(tmp_path, config), settings))
    assert fetch_base(Adapter(tmp_path, config | {field: "main"}), settings) == gated_hub


def test_the_variable_that_moves_a_full_cache_wins_over_the_one_that_placed_it(monkeypatch, tmp_path):
    def download(*_, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "hf_hub_download", download)
    (name,) = advice(r"name another folder in (\w+)", partial(hub.download, models.SENTIMENT, Settings()))
    variables = os.environ | {"HF_HOME": "/full", "HF_HUB_CACHE": "/full/hub", name: str(tmp_path)}
    asks = "from sagemaker_hf_inference.models import hub; print(hub.constants.HF_HUB_CACHE)"
    assert subprocess.check_output([sys.executable, "-c", asks], env=variables, text=True).startswith(str(tmp_path))


@pytest.mark.parametrize("way", ["move them", "remove", "save that model"])
def test_an_adapter_whose_base_is_in_doubt(load, tmp_path, way):
    model = models.tiny("BertModel", tmp_path)
    peft.get_peft_model(model, peft.IA3Config(task_type="FEATURE_EXTRACTION")).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/gone/base-model")
    start = partial(load, tmp_path, **ON_TORCH)
    base, config = advice(r"move them and their config\.json to (\w+)/\..*remove (\S+)\.$", start)
    if way == "remove":
        (tmp_path / config).unlink()
    elif way == "move them":
        (tmp_path / base).mkdir()
        for name in ("config.json", "model.safetensors"):
            shutil.move(tmp_path / name, tmp_path / base)
    else:
        (tmp_path / "model.safetensors").unlink()
        models.tiny("BertModel", *advice(r"Save that model in (\S+),", start))
    assert start().ask("A day.")
