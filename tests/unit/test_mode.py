"""The table of modes, on every set of hooks, with and without --batch-hooks, for every kind of model."""

from dataclasses import replace
from itertools import product

import pytest

from sagemaker_hf_inference.core.messages import Sharing
from sagemaker_hf_inference.handler.hooks import Hook, Hooks
from sagemaker_hf_inference.handler.mode import decide, prepare_for
from sagemaker_hf_inference.handler.traits import ModelTraits


def _yielding():
    yield


_HOOKS = {
    name: (name, print) for name in ("load", "preprocess", "predict", "predict_batch", "postprocess", "transform")
}
_HOOKS["stream"] = ("postprocess", _yielding)

# task_batches, task_generates, has_shared_generator, has_shared_engine, may_be_shared
MODELS = {
    "batched task": ModelTraits(True, False, False, False, True),
    "generating task": ModelTraits(True, True, True, False, True),
    "own generator": ModelTraits(False, False, True, False, True),
    "own encoder": ModelTraits(False, False, False, True, True),
    "encoder on torch": ModelTraits(False, False, False, False, True),
    "no torch": ModelTraits(False, False, False, False, False),
}
SCRIPTS = [
    " ".join(filter(None, names))
    for names in [
        *product(["", "load"], ["", "preprocess"], ["", "predict", "predict_batch"], ["", "postprocess", "stream"]),
        *product(["", "load"], ["transform"]),
    ]
]
# As docs/hooks.md lists them.
CANNOT_TELL = {"", "preprocess", "load", "postprocess", "load postprocess"}
EVERY_MODEL = [ModelTraits(*traits) for traits in product([False, True], repeat=5) if traits[:2] != (False, True)]


def hooks_of(script, asked=False):
    return Hooks(**{_HOOKS[name][0]: Hook(name, _HOOKS[name][1], 1) for name in script.split()}, asks_overlap=asked)


@pytest.mark.parametrize(
    ("script", "asked", "model", "sharing", "exclusive", "generates", "advice"),
    [
        ("load preprocess predict_batch stream", True, "own encoder", "batched", None, False, ""),
        ("postprocess", True, "generating task", "overlapped", None, True, ""),
        ("postprocess", False, "generating task", "batched", "stream", True, ""),
        ("", False, "generating task", "batched", None, True, ""),
        ("load", True, "generating task", "batched", None, True, ""),
        ("load postprocess", True, "batched task", "batched", "stream", False, ""),
        ("preprocess", True, "encoder on torch", "alone", "stream", False, ""),
        ("stream", True, "generating task", "overlapped", None, True, ""),
        ("load predict", True, "own generator", "overlapped", None, True, ""),
        ("transform", True, "own encoder", "overlapped", "stream", False, ""),
        ("load", True, "own encoder", "overlapped", "stream", False, ""),
        ("load predict", True, "encoder on torch", "alone", "request", False, "predict_batch_fn"),
        ("load preprocess", False, "batched task", "alone", "request", False, "check MODEL --samples"),
        ("load", False, "own encoder", "alone", "stream", False, "check MODEL --samples"),
        ("load predict", False, "no torch", "alone", "request", False, "predict_batch_fn"),
        ("load", False, "no torch", "alone", "stream", False, ""),
    ],
)
def test_each_row(script, asked, model, sharing, exclusive, generates, advice):
    mode = decide(hooks_of(script, asked), MODELS[model])
    assert (mode.sharing, mode.exclusive, mode.generates) == (sharing, exclusive, generates)
    assert advice in mode.advice if advice else not mode.advice
    assert str(mode).startswith(f"{sharing}, as {mode.reason}.")


@pytest.mark.parametrize("script", SCRIPTS)
def test_unless_it_asks_a_script_shares_its_worker_only_where_it_cannot_tell(script):
    for model in EVERY_MODEL:
        mode = decide(hooks_of(script), model)
        if "predict_batch" in script:
            expected = "batched", None
        elif script not in CANNOT_TELL:
            expected = "alone", "request"
        else:
            streams_unseen = model.task_generates and "postprocess" not in script
            expected = "batched" if model.task_batches else "alone", None if streams_unseen else "stream"
        assert (mode.sharing, mode.exclusive) == expected, model


@pytest.mark.parametrize("script", SCRIPTS)
def test_asking_overlaps_a_script_that_would_run_alone_if_its_model_allows(script):
    for model in EVERY_MODEL:
        unasked, asked = (decide(hooks_of(script, one), model) for one in (False, True))
        has_shared_calls = model.has_shared_generator or model.has_shared_engine
        if unasked.batches:
            assert asked.overlaps if unasked.generates and "postprocess" in script else asked == unasked, model
        elif has_shared_calls and prepare_for(hooks_of(script, True)) is Sharing.OVERLAPPED:
            assert (asked.sharing, asked.generates, asked.advice) == ("overlapped", model.has_shared_generator, "")
        else:
            assert (asked.sharing, asked.exclusive) == ("alone", unasked.exclusive), model
            assert "--samples" not in asked.advice


@pytest.mark.parametrize("script", SCRIPTS)
def test_what_the_engines_are_prepared_for(script):
    unasked, asked = (prepare_for(hooks_of(script, one)) for one in (False, True))
    assert unasked == ("batched" if script in CANNOT_TELL else "alone")
    assert asked == (
        unasked if "predict_batch" in script or script in ("", "preprocess", "postprocess") else "overlapped"
    )


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("script", SCRIPTS)
def test_an_async_hook_lets_requests_wait_together_and_the_default_prediction_batch(script, asked):
    plain = hooks_of(script, asked)
    for model, name in product(EVERY_MODEL, script.split()):
        step = _HOOKS[name][0]
        mode = decide(replace(plain, **{step: replace(getattr(plain, step), is_async=True)}), model)
        if step == "load":  # which no request waits for
            assert mode == decide(plain, model)
            continue
        assert (mode.awaits, mode.exclusive, mode.reason.endswith(f"{name} is async")) == (True, None, True)
        is_default = not plain.own_prediction
        assert mode.batches == (decide(plain, model).batches or (is_default and model.task_batches)), model
        assert mode.batches or mode.sharing == "concurrent"
