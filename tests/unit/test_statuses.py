"""A bad request is the caller's fault, with a 4xx. What we did not foresee is ours, with a 500."""

import inspect
import sys

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.tasks.media.batched import BatchedMedia
from sagemaker_hf_inference.tasks.spec import spec_named
from tests.support import models
from tests.support.every_task import CASES, IMAGE, SOUND, load_case
from tests.support.services import load_service

pytestmark = pytest.mark.both_transformers

VALUES = [
    None,
    True,
    0,
    1,
    2,
    -1,
    0.5,
    1e-40,
    10**30,
    float("nan"),
    "",
    "a",
    "\ud800",
    [],
    [3],
    [10**6],
    ["a"],
    {"a": 1},
]
CHATS = [[{"role": "user", "content": content}] for content in ("hi", None, 7, [7])]
INPUTS = [
    *VALUES,
    *CHATS,
    IMAGE[:99],
    SOUND[:99],
    [[IMAGE]],
    {"image": IMAGE},
    {"input_ids": [5], "token_type_ids": [9]},
]
# Unsetting these would let a random model write for long.
SLOW = {"generate_kwargs", "max_new_tokens"}
# Pipelines take these only for old programs, or as objects, or to name the file that is the input.
NOT_FOR_CALLERS = {"self", "kwargs", "return_type", "offset_mapping", "parameters"}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    if request.param == "table-question-answering" and transformers.__version__.startswith("4."):
        pytest.skip("this version's TAPAS tokenizer does not work with pandas 3")
    return CASES[request.param], load_case(load_service, request.param, tmp_path_factory.mktemp("case"))


@settings(max_examples=40)
@given(data=st.data())
def test_no_parameter_gives_a_500(case, data):
    case, service = case
    names = sorted(name for name in service.task.known_parameters if name not in SLOW)
    parameters = data.draw(st.dictionaries(st.sampled_from(names), st.sampled_from(VALUES), min_size=1, max_size=2))
    assert service.send({"inputs": case.inputs, "parameters": case.parameters | parameters}).status < 500


def test_no_input_gives_a_500(case):
    case, service = case
    fields = case.inputs if isinstance(case.inputs, dict) else {}
    for inputs in [*INPUTS, [case.inputs, 7], *(fields | {name: value} for name in fields for value in VALUES)]:
        assert service.send({"inputs": inputs, "parameters": case.parameters}).status < 500, inputs


def test_an_unknown_parameter_is_refused_and_the_pipelines_own_are_known(case):
    case, service = case
    assert service.ask(case.inputs, **case.parameters, batch_size=1)
    is_compiled = service.description.mode.batches and not (
        service.task.generates or isinstance(service.task, BatchedMedia)
    )
    assert is_compiled == spec_named(service.task.name).is_compiled
    assert "'no_such'" in service.refusal(case.inputs, **case.parameters, no_such=1)
    if service.task.name not in ("sentence-embeddings", "text-ranking"):
        own = inspect.signature(service.pipeline._sanitize_parameters).parameters
        named = {name for name, one in own.items() if one.kind != one.VAR_KEYWORD}
        assert named - NOT_FOR_CALLERS <= service.task.known_parameters.keys()


@pytest.mark.parametrize("error", [TypeError, KeyError, ValueError, IndexError])
@pytest.mark.parametrize(
    "place", ["handler.service.decode", "tasks.text.base.as_row", "tasks.batched.length_of", "handler.service.encode"]
)
def test_a_bug_in_a_default_step_is_a_500(load, tmp_path, monkeypatch, caplog, place, error):
    def bug(*arguments, **keywords):
        raise error("a detail of ours")

    service = load_case(load, "text-classification", tmp_path)
    monkeypatch.setattr(f"sagemaker_hf_inference.{place}", bug)
    response = service.send({"inputs": "A fine day."})
    assert (response.status, b"a detail" in response.body) == (500, False)
    assert "a detail of ours" in caplog.text


def test_options_that_the_library_refuses_are_a_400(load, tmp_path):
    service = load_case(load, "text-generation", tmp_path)
    assert "num_return_sequences" in service.refusal("Once", do_sample=False, num_return_sequences=2)
    assert "token id" in service.refusal("Once", forced_eos_token_id=10**6)


@pytest.mark.parametrize(
    "source",
    [
        "def load_fn(model_dir): return lambda inputs: inputs['absent']",
        "def load_fn(model_dir): return lambda: 1",
        "def load_fn(model_dir): pass\ndef predict_fn(data, model): yield data['absent']",
    ],
)
def test_the_users_own_code_keeps_its_statuses_in_a_default_step(load, tmp_path, source):
    assert (
        load(models.with_script(tmp_path, source)).send({"inputs": {}}, accept="text/event-stream, */*").status == 400
    )


@pytest.mark.parametrize("function", ["compare", "length_of"])
def test_a_bug_in_choosing_an_engine_stops_start_up(load, tmp_path, monkeypatch, function):
    """It must not pass for a model that cannot be batched."""
    monkeypatch.setattr(sys.modules["sagemaker_hf_inference.engines.checking.probing"], function, None)
    with pytest.raises(StartupError, match="TypeError"):
        load_case(load, "text-classification", tmp_path)


def test_a_model_with_unusual_outputs_runs_on_its_pipeline(load, tmp_path):
    script = """
        import transformers
        def load_fn(folder):
            pipeline = transformers.pipeline("feature-extraction", folder)
            pipeline.model.config.return_dict = False
            return pipeline
    """
    CASES["feature-extraction"].save(tmp_path)
    service = load(models.with_script(tmp_path, script))
    assert (service.description.mode.batches, len(service.ask("a")[0])) == (False, 3)
