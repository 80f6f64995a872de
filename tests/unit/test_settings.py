import re
from dataclasses import fields
from pathlib import Path

import msgspec
import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import MIB, Settings


def test_a_flag_beats_a_variable_and_an_empty_variable_is_unset():
    environ = {"SAGEMAKER_MODEL_SERVER_WORKERS": "3", "SAGEMAKER_PROGRAM": ""}
    assert Settings.read(environ).workers == 3
    assert Settings.read(environ, workers=5).workers == 5
    assert Settings.read(environ).program == "inference.py"


def test_existing_variables_keep_their_units():
    settings = Settings.read({"SAGEMAKER_MODEL_SERVER_TIMEOUT": "2", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "6"})
    assert (settings.timeout, settings.max_request_bytes) == (120, 6 * MIB)


@pytest.mark.parametrize(
    ("name", "text", "setting", "value"),
    [
        ("HF_TRUST_REMOTE_CODE", "Yes", "trust_remote_code", True),
        ("HF_TRUST_REMOTE_CODE", "True", "trust_remote_code", True),
        ("SAGEMAKER_HF_PROGRESS", "OFF", "progress", False),
        ("SAGEMAKER_HF_PROGRESS", "0", "progress", False),
        ("SAGEMAKER_HF_PRECISION", "INT8", "precision", "int8"),
        ("SAGEMAKER_BATCH_STRATEGY", "SingleRecord", "batch_strategy", "SINGLE_RECORD"),
        ("SAGEMAKER_HF_PORT", "80, 8080", "port", (80, 8080)),
        ("SAGEMAKER_HF_ALLOW_ORIGINS", "https://A.example/, *", "allow_origins", ("https://a.example", "*")),
        ("SAGEMAKER_HF_ALLOW_HOSTS", "*.Example.com.", "allow_hosts", ("*.example.com",)),
        ("SAGEMAKER_HF_STALL_SECONDS", ".5", "stall_seconds", 0.5),
        ("SAGEMAKER_HF_NAME", "null", "name", "null"),
        ("HF_MODEL_REVISION", "1.10", "revision", "1.10"),
        ("NEURON_RT_VISIBLE_CORES", "0-2,5", "neuron_cores", (0, 1, 2, 5)),
    ],
)
def test_values_as_people_write_them(name, text, setting, value):
    assert getattr(Settings.read({name: text}), setting) == value


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("SAGEMAKER_HF_WORKERS", "0", "a whole number from 1"),
        ("SAGEMAKER_HF_WORKERS", "null", "a whole number from 1"),
        ("SAGEMAKER_HF_WORKERS", "1.5", "a whole number from 1"),
        ("SAGEMAKER_HF_PORT", "80,70000", "a list, each a whole number from 1 to 65535"),
        ("HF_TRUST_REMOTE_CODE", "maybe", "true or false"),
        ("SAGEMAKER_HF_PARAMETERS", "[1]", "a JSON object"),
        ("SAGEMAKER_HF_PARAMETERS", "{top_k: 2}", "a JSON object"),
        ("SAGEMAKER_HF_PRECISION", "int4", "one of fp32, half, int8"),
        ("SAGEMAKER_HF_LOAD_TIMEOUT", "nan", "a number of seconds above 0"),
        ("SAGEMAKER_MODEL_SERVER_TIMEOUT", "0", "a number of minutes above 0"),
        ("SAGEMAKER_HF_ALLOW_ORIGINS", "app.example.com", "origins such as"),
        ("SAGEMAKER_HF_ALLOW_HOSTS", "example.com:80", "names with no scheme or port"),
    ],
)
def test_a_bad_value_is_quoted_with_its_name(name, value, expected):
    with pytest.raises(StartupError) as refusal:
        Settings.read({name: value})
    assert f"{name} is {value!r}, but must be {expected}" in str(refusal.value)


def test_tokens_are_not_printed():
    assert "hf_secret" not in repr(Settings.read({"HF_TOKEN": "hf_secret"}))


def test_the_manual_lists_every_setting_with_its_default():
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "operations.md").read_text().partition("## Settings")[2] + (docs / "limits.md").read_text()
    rows = [line.split("|")[1:3] for line in manual.splitlines() if line.startswith("| `")]
    documented = {tuple(re.findall(r"\w+", names)): default.strip(" `") for names, default in rows}
    assert documented.keys() == {tuple(setting.metadata["variables"]) for setting in fields(Settings)}
    for setting in fields(Settings):
        names = tuple(setting.metadata["variables"])
        assert bool(documented[names]) == (setting.default not in (None, "")), names
        assert getattr(Settings.read({names[0]: documented[names]}), setting.name) == setting.default, names


def test_a_worker_gets_a_value_that_no_variable_could_give():
    settings = Settings.read({"SAGEMAKER_MODEL_SERVER_TIMEOUT": "999999"})
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(settings), type=Settings).timeout == 60 * 999999
