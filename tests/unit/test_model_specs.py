"""How several models are named: in arguments, in a file, and by a caller."""

from dataclasses import replace

import pytest
from huggingface_hub import constants

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.specs import specs_for
from sagemaker_hf_inference.server.models.store import requested_spec


def test_one_model_keeps_the_servers_name_and_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "epoch=3,lr=1").mkdir()
    for source in ("org/model", "epoch=3,lr=1", "s3://bucket/day=1/model.tar.gz"):
        (spec,) = specs_for([source], Settings())
        assert (spec.name, spec.source, spec.settings) == ("model", source, Settings())


def test_arguments_give_each_its_name_and_settings():
    ranker = 'rank=org/b,task=text-ranking,batch-hooks=true,parameters={"a": 1, "b": 2},precision=fp32'
    first, second, third = specs_for(["org/a", ranker, "s3://b/c.tar.gz"], Settings(precision="int8"))
    assert [one.name for one in (first, second, third)] == ["a", "rank", "c"]
    assert (first.settings.precision, first.settings.task, first.settings.workers) == ("int8", None, 1)
    own = second.settings
    assert (own.task, own.batch_hooks, own.parameters, own.precision) == (
        "text-ranking",
        True,
        {"a": 1, "b": 2},
        "fp32",
    )


def test_one_named_model_has_the_machine_to_itself():
    (spec,) = specs_for(["rank=org/b,task=text-ranking"], Settings())
    assert (spec.name, spec.settings) == ("rank", Settings(task="text-ranking"))


def from_file(folder, text):
    (folder / "models.yaml").write_text(text)
    return specs_for([], Settings(models=str(folder / "models.yaml")))


def test_a_files_paths_start_at_its_folder_and_a_revision_stays_as_written(tmp_path):
    (tmp_path / "saved").mkdir()
    text = "a: saved\nb:\n  source: org/b\n  code: hooks\n  revision: 1.10\n  workers: 2\n  parameters: {top_k: 2}"
    a, b = from_file(tmp_path, text)
    assert (a.source, b.source, b.settings.code) == (str(tmp_path / "saved"), "org/b", str(tmp_path / "hooks"))
    assert (b.settings.revision, b.settings.workers, b.settings.parameters) == ("1.10", 2, {"top_k": 2})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: x\na: y", "a stands twice"),
        ("models:\n  a: x", "Remove the line"),
        ("- x", "each model's name"),
        ("a: [", "cannot be read"),
        ("a:\n  task: fill-mask", "needs a source"),
        ("a:\n  source: x\n  trust_remote_code: true", "model a: There is no field 'trust_remote_code'"),
        ("a:\n  source: x\n  precision: int4", "For the model a, precision is 'int4', but must be one of"),
    ],
)
def test_a_faulty_file_stops_start_up(tmp_path, text, words):
    with pytest.raises(StartupError, match=words):
        from_file(tmp_path, text)


def test_likely_slips_in_arguments_get_their_own_advice(tmp_path):
    (tmp_path / "m.yaml").touch()
    for argument, words in [(str(tmp_path / "m.yaml"), "use --models"), ("a=org/b,int8", "precision=int8")]:
        with pytest.raises(StartupError, match=words):
            specs_for([argument], Settings())


def test_two_models_of_one_name_stop_start_up():
    with pytest.raises(StartupError, match="Two models are named model"):
        specs_for(["a/model", "b/model"], Settings())


def test_a_caller_cannot_run_what_an_earlier_call_has_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (snapshot := tmp_path / "hub/models--org--a/snapshots/abc1").joinpath("code").mkdir(parents=True)
    (tmp_path / "link").symlink_to(snapshot / "code")
    shared = Settings(base_dir=str(tmp_path))
    spec = requested_spec("a", str(snapshot), {}, shared)
    assert (spec.source, spec.settings.revision) == ("org/a", "abc1")  # and so under the rules for a Hub model
    for source, fields in [(snapshot / "code", {}), ("org/b", {"code": str(tmp_path / "link")})]:
        with pytest.raises(InferenceError, match="HF_TRUST_REMOTE_CODE"):
            requested_spec("a", str(source), fields, shared)
    with pytest.raises(InferenceError, match="name of a file"):
        requested_spec("a", "org/b", {"program": str(snapshot / "code/inference.py")}, Settings())
    assert requested_spec("a", str(snapshot), {}, replace(shared, trust_remote_code=True)).source == str(snapshot)


@pytest.mark.parametrize("source", ["absent", "s3://bucket/model.tar.gz", "org/model.tar.gz", "org/model.tgz"])
def test_a_caller_names_only_a_local_model_or_a_hub_id(source):
    with pytest.raises(InferenceError, match="no folder or archive"):
        requested_spec("a", source, {}, Settings())


@pytest.mark.parametrize("field", ["workers", "threads"])
def test_a_caller_cannot_ask_for_any_number_of_processes_or_threads(field):
    assert getattr(requested_spec("a", "org/b", {field: 1}, Settings()).settings, field) == 1
    with pytest.raises(InferenceError, match=f'"{field}" must be at most'):
        requested_spec("a", "org/b", {field: 100_000}, Settings())
