import json
import logging

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from tests.support.models import with_script
from tests.support.services import request

LOAD = "def load_fn(model_dir): return 'model'\n"
PREDICT = "def predict_fn(data, model): return data\n"


@pytest.fixture
def script(load, tmp_path):
    return lambda source, **environ: load(with_script(tmp_path, source), **environ)


@pytest.mark.parametrize(
    "names", [("load_fn", "preprocess_fn", "postprocess_fn"), ("model_fn", "input_fn", "output_fn")]
)
def test_each_step_gets_what_the_one_before_returned(script, tmp_path, names):
    service = script(f"""
        def {names[0]}(model_dir): return model_dir
        def {names[1]}(body, content_type): return [body, content_type]
        def predict_fn(data, model): return [*data, model]
        def {names[2]}(prediction, accept): return [*prediction, accept]
    """)
    response = service.send("a,b\n".encode("utf-16"), "Text/CSV; charset=utf-16; header=present", accept="*/*")
    assert json.loads(response.body) == ["a,b\n", "text/csv; header=present", str(tmp_path), "application/json"]


@pytest.mark.parametrize(("parameters", "is_taken_for_a_hook"), [("", False), ("prediction", True)])
def test_only_a_function_with_parameters_may_be_a_misnamed_hook(script, caplog, parameters, is_taken_for_a_hook):
    script(LOAD + PREDICT + f"import functools\n@functools.cache\ndef output({parameters}): pass")
    assert ("rename output to output_fn" in caplog.text) == is_taken_for_a_hook


def test_the_incumbents_name_wins_with_a_warning(script, caplog):
    service = script(LOAD + "def model_fn(model_dir): return 'other'\ndef predict_fn(data, model): return model")
    assert service.ask(1) == "other"
    assert "both load_fn and model_fn" in caplog.text


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("def load(model_dir): pass", "rename load to load_fn"),
        ("def predict_func(data, model): pass", "rename predict_func to predict_fn"),
        (LOAD + "def predict_fn(data): pass", "predict_fn(processed_data, model)"),
        (LOAD + "def predict_fn(a, b, c, d): pass", "wrong parameters"),
        (LOAD + "predict_fn = 3", "not a function"),
        (LOAD + PREDICT + "def transform_fn(a, b, c, d): pass", "transform_fn beside predict_fn"),
        (LOAD, "add `def predict_fn"),
        ("import nothing_of_this_name", "list its package in code/requirements.txt"),
        ("def load_fn(:", "SyntaxError"),
        ("def load_fn(model_dir): raise SystemExit('no licence')", "no licence"),
    ],
)
def test_a_script_that_cannot_work_stops_start_up(script, source, advice):
    with pytest.raises(StartupError) as refusal:
        script(source)
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    ("returned", "body", "content_type"),
    [
        ("'é'", "é".encode(), "text/csv"),
        ("b'\\xff'", b"\xff", "text/csv"),
        ("('hi', 'text/plain')", b"hi", "text/plain"),
        ("('a', 'b')", b'["a","b"]', "application/json"),
        ("{'a': None}", b'{"a":null}', "application/json"),
        ("iter(['a', b'b', {'c': 1}])", b'ab{"c":1}\n', "text/csv"),
    ],
)
def test_what_postprocess_returns(script, returned, body, content_type):
    response = script(LOAD + PREDICT + f"def postprocess_fn(prediction): return {returned}").send({}, accept="text/csv")
    assert (response.body, response.headers["content-type"]) == (body, content_type)


@pytest.mark.parametrize(
    ("raised", "status"),
    [
        ("ValueError('x')", 400),
        ("KeyError('x')", 400),
        ("Exception('x')", 400),
        ("RuntimeError('x')", 500),
        ("SystemExit(1)", 500),
        ("MemoryError()", 507),
        ("InferenceError('x', 402)", 402),
        ("PredictionException('x', 429)", 429),
        ("errors.UnsupportedFormatError('x')", 415),
    ],
)
def test_an_errors_type_decides_the_status_and_whether_a_traceback_is_logged(script, caplog, raised, status):
    service = script(f"""
        from mms.service import PredictionException
        from sagemaker_inference import errors
        from sagemaker_hf_inference import InferenceError
        def load_fn(model_dir): pass
        def predict_fn(data, model): raise {raised}
    """)
    response = service.send({"inputs": "private words"})
    assert response.status == json.loads(response.body)["code"] == status
    assert ("in predict_fn" in caplog.text) == (not raised.startswith("InferenceError"))
    assert "private words" not in caplog.text + response.body.decode()


def test_whatever_preprocess_raises_is_the_callers_fault(script):
    assert script(LOAD + PREDICT + "def preprocess_fn(body): raise RuntimeError('no')").send({}).status == 400


def test_a_failed_batch_is_retried_in_parts_from_the_bodies(script):
    service = script("""
        def load_fn(model_dir): pass
        def predict_batch_fn(batch, model):
            return [12 // data.pop("n") if data["n"] >= 0 else ValueError("negative") for data in batch]
    """)
    responses = service.handle([request({"n": n}) for n in (1, 2, 0, -1, 4)])
    assert [response.status for response in responses] == [200, 200, 500, 400, 200]
    assert [responses[index].body for index in (0, 1, 4)] == [b"12", b"6", b"3"]


def test_a_batch_hook_must_answer_each_item(script):
    response = script(LOAD + "def predict_batch_fn(batch, model): return []").send({})
    assert response.status == 500
    assert b"as long as its batch" in response.body


def test_the_context_follows_the_batch_also_when_load_fn_kept_it(script):
    service = script("""
        def load_fn(model_dir, context): return context
        def predict_batch_fn(batch, kept):
            for index in range(len(batch)):
                kept.set_response_header(index, "X-Echo", kept.get_request_header(index, "X-TAG") + "\\r\\nEvil: é")
            return batch
        def postprocess_fn(prediction, accept, context):
            context.set_response_status(201)
            return context.get_all_request_header(0)["X-Tag"]
    """)
    responses = service.handle([request({}, x_tag="a"), request("{broken", x_tag="b"), request({}, x_tag="c")])
    assert [response.status for response in responses] == [201, 400, 201]
    assert (responses[2].body, responses[2].headers["x-echo"]) == (b"c", "c%0D%0AEvil: %C3%A9")


def test_scripts_for_the_incumbent_find_its_modules(script):
    service = script("""
        from sagemaker_huggingface_inference_toolkit import content_types
        from sagemaker_huggingface_inference_toolkit.decoder_encoder import decode, encode
        def model_fn(model_dir): return len
        def transform_fn(model, body, content_type, accept):
            return encode([{"length": model(text)} for text in decode(body, content_type)["inputs"]], content_types.CSV)
    """)
    assert service.send("inputs\nabc\n", "text/csv").body == b"length\r\n3\r\n"


def test_the_model_folder_is_not_written_to(load, tmp_path):
    with_script(tmp_path, "value = 7", name="sibling.py")
    service = load(with_script(tmp_path, LOAD + "import sibling\ndef predict_fn(data, model): return sibling.value"))
    assert service.ask(1) == 7
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["code", "inference.py", "sibling.py"]


def test_metrics_become_log_lines(script, caplog):
    caplog.set_level(logging.INFO)
    script(LOAD + "def predict_fn(data, model, context): context.metrics.add_counter('Seen', 2)").send({})
    assert "Metric Seen: 2 count" in caplog.text
