import re
from dataclasses import fields
from pathlib import Path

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
    ("name", "value"),
    [("SAGEMAKER_HF_WORKERS", "0"), ("HF_TRUST_REMOTE_CODE", "maybe"), ("SAGEMAKER_HF_PARAMETERS", "[1]")],
)
def test_a_bad_value_is_quoted_with_its_name(name, value):
    with pytest.raises(StartupError) as refusal:
        Settings.read({name: value})
    assert f"{name} is {value!r}" in str(refusal.value)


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
