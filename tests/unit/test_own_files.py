"""No command writes over what it reads, or takes in what an earlier run wrote."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from sagemaker_hf_inference.core.disk import walk
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.models.source import LocalModel
from tests.support import models
from tests.support.commands import ECHO, Commands, column_of
from tests.support.servers import BIN

MODEL = ["code/inference.py", "config.json", "model.safetensors"]


@pytest.fixture
def commands(tmp_path, monkeypatch, caplog):
    """In a folder with the model m, a script of its own in src, and in.csv."""
    models.with_script(tmp_path / "m", ECHO)
    shutil.copytree(tmp_path / "m/code", tmp_path / "src")
    files = {"m/config.json": "{}", "m/model.safetensors": "weights", "m/.env": "A=1", "in.csv": "text\na\nb\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return Commands(tmp_path, monkeypatch, caplog)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def packed(path="model.tar.gz"):
    with tarfile.open(path) as tar:
        return tar.getnames()[1:]


def assert_refused(commands, line, **environ):
    before = contents()
    assert "--output" in commands.refusal(line, **environ)
    assert contents() == before


@pytest.mark.parametrize("is_ours", [True, False])
def test_package_does_not_replace_the_archive_that_it_reads(commands, is_ours):
    commands.run("package m --no-check") if is_ours else shutil.make_archive("model", "gztar", "m")
    os.symlink("model.tar.gz", "link.tar.gz")
    os.link("model.tar.gz", "hard.tar.gz")
    for rest in ["model.tar.gz", "link.tar.gz", "model.tar.gz --output m/../link.tar.gz", "hard.tar.gz"]:
        assert_refused(commands, f"package {rest} --no-check")
    commands.run("package model.tar.gz --no-check --output new.tar.gz")
    assert packed("new.tar.gz") == MODEL


def test_the_default_name_does_not_replace_an_archive_from_elsewhere(commands):
    shutil.make_archive("model", "gztar", "m")
    assert_refused(commands, "package m --no-check")


@pytest.mark.parametrize("output", ["m/model.safetensors", "m/.env", "src/inference.py", "link", "hard", "blob"])
def test_package_does_not_replace_a_file_of_the_model(commands, output):
    os.symlink("m/config.json", "link")
    os.link("m/config.json", "hard")
    Path("blob").write_text("as in the Hub's cache")
    os.symlink("../blob", "m/vocab.txt")
    assert_refused(commands, f"package m --code src --no-check --output {output}")


def test_package_does_not_replace_an_adapters_base(commands):
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"base_model_name_or_path": "m"}')
    assert_refused(commands, "package lora --no-check --output m/model.safetensors")


def test_a_second_run_does_not_take_in_the_first(commands, monkeypatch, caplog):
    monkeypatch.chdir("m")
    commands.run("package . --no-check")
    first = Path("model.tar.gz").read_bytes()
    for name in ["fast", "builds/faster"]:
        optimized.write(LocalModel(os.getcwd(), os.path.abspath("code/inference.py")), Path(name).resolve(), [])
    assert sorted(os.listdir("builds/faster")) == ["code", "config.json", "model.safetensors", "sagemaker-hf.json"]
    for output in ["code/v2.tgz", "model.tar.gz"]:
        commands.run(f"package . --no-check --output {output}")
        assert Path(output).read_bytes() == first
    assert "an earlier run wrote them (0.0 MB): builds/faster/, code/v2.tgz, fast/." in caplog.text
    models.pack(Path.cwd(), Path("../uploaded.tar.gz"))
    assert packed("../uploaded.tar.gz") == MODEL
    commands.run("package . --no-check --include code/v2.tgz")
    assert packed() == sorted([*MODEL, "code/v2.tgz"])


def test_an_archive_beside_a_wrapped_model_does_not_hide_it(commands):
    os.renames("m", "outer/m")
    for _ in range(2):
        commands.run("package outer --no-check --output outer/model.tar.gz")
        assert packed("outer/model.tar.gz") == MODEL


def test_an_optimized_folder_that_the_model_needs_stays(commands):
    optimized.write(LocalModel(os.path.abspath("m")), Path("m/named").resolve(), [])
    Path("m/code/inference.py").write_text("def load_fn(model_dir): return open(f'{model_dir}/named/config.json').read")
    Path("m/other").mkdir()
    Path("m/other/sagemaker-hf.json").write_text('{"format": 1}')
    commands.run("package m --no-check")
    assert {"named/model.safetensors", "other/sagemaker-hf.json"} <= set(packed())


@pytest.mark.parametrize("model", ["m", "given.tar.gz"])
def test_the_scripts_folder_does_not_bring_the_model_again(commands, model):
    os.renames(shutil.make_archive("given", "gztar", "m") if model != "m" else "m", f"src/{model}")
    commands.run(f"package src/{model} --code src --no-check")
    assert packed() == MODEL


@pytest.mark.parametrize("code", ["m", "m/src", "m/code/v2"])
def test_the_script_that_was_named_is_the_one_that_is_packed(commands, capfd, code):
    Path(code).mkdir(exist_ok=True)
    Path(code, "inference.py").write_text("def load_fn(model_dir): return lambda text: 'named'")
    commands.run(f"package m --code {code} --no-check")
    commands.run("invoke model.tar.gz a")
    assert capfd.readouterr().out.endswith('"named"')


@pytest.mark.parametrize("output", ["in.csv", "hard.csv", "m/config.json", "src/inference.py", "m/labels.csv"])
def test_transform_does_not_replace_what_it_reads(commands, output):
    os.link("in.csv", "hard.csv")
    Path("m/labels.csv").write_text("text,label\na,1\n")
    Path("src/tables.py").write_text("LABELS = 'labels.csv'")
    assert_refused(commands, f"transform m in.csv --code src --output {output}")


def test_transform_replaces_neither_an_archive_nor_the_samples_nor_a_file_with_the_journals_name(commands):
    commands.run("package m --no-check")
    assert_refused(commands, "transform model.tar.gz in.csv --output model.tar.gz")
    shutil.copy("in.csv", "samples.csv")
    assert_refused(commands, "transform m in.csv --output samples.csv", SAGEMAKER_HF_SAMPLES="samples.csv")
    shutil.copy("in.csv", "._out.partial")
    os.symlink("m/config.json", "._linked.partial")
    for rest in ["._out.partial --output out.csv", "in.csv --output out.csv", "in.csv --output linked.csv"]:
        assert_refused(commands, f"transform m {rest}")


def test_transform_does_not_add_to_its_input(commands):
    with open("in.csv", "a") as file:
        result = subprocess.run([BIN / "sagemaker-hf", "transform", "m", "in.csv"], stdout=file, stderr=subprocess.PIPE)
    assert (b"written over the input" in result.stderr, Path("in.csv").read_text()) == (True, "text\na\nb\n")


def test_transform_replaces_its_earlier_output_in_the_models_folder(commands):
    commands.run("transform m in.csv --output m/out.csv")
    Path("in.csv").write_text("text\nc\n")
    commands.run("transform m in.csv --output m/out.csv")
    assert column_of("m/out.csv", "read") == ["c"]


def test_a_link_to_itself_hides_no_file_from_the_search(tmp_path):
    for name in "abc":
        (tmp_path / name).symlink_to(name)
    assert sorted(entry.name for entry in walk([tmp_path], lambda _: True)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [("--instances 2 --role R", "--role, --instances"), ("--output s3://b/out", "the s3:// --output")],
)
def test_a_jobs_flags_are_refused_for_a_local_file(commands, flags, named):
    assert f"Leave out {named}," in commands.refusal(f"transform m in.csv {flags}")
