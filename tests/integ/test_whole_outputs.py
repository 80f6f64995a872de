"""What a command writes appears whole or not at all."""

import os
import resource
import signal
import subprocess

import pytest

from sagemaker_hf_inference.core.disk import exit_on_stop_signals
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.models.source import LocalModel
from tests.support.models import with_script
from tests.support.servers import BIN, eventually, run_cli

pytestmark = pytest.mark.slow

# A column for each row makes the output far larger than anything else that is written.
SCRIPT = "def load_fn(model_dir): return lambda text: {text: 1}"
EARLIER = "the earlier output"
JOURNAL = "._result.partial"


@pytest.fixture
def work(tmp_path):
    """A model, its input, and out/, which holds an earlier output."""
    with_script(tmp_path / "model", SCRIPT)
    (tmp_path / "model/weights.bin").write_bytes(os.urandom(40_000_000))
    (tmp_path / "in.csv").write_text("inputs\n" + "".join(f"t{number}\n" for number in range(2000)))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/result").write_text(EARLIER)
    return tmp_path


def start(work, command, **options):
    arguments = {"transform": ["model", "in.csv"], "package": ["model", "--no-check"]}[command]
    command_line = [BIN / "sagemaker-hf", command, *arguments, "--output", "out/result"]
    return subprocess.Popen(command_line, cwd=work, stderr=subprocess.PIPE, text=True, **options)


def files_in(folder):
    """But for the rows that are kept for --resume."""
    return {path.name: path.read_text(errors="replace")[:50] for path in folder.iterdir() if path.name != JOURNAL}


@pytest.mark.parametrize("command", ["transform", "package"])
def test_sigterm_while_writing(work, command):
    with start(work, command) as process:
        eventually(
            lambda: len({*os.listdir(work / "out")} - {JOURNAL}) > 1 or (work / "out/result").read_text() != EARLIER
        )
        process.terminate()
    assert files_in(work / "out") == {"result": EARLIER}
    assert process.returncode == 128 + signal.SIGTERM


def test_sigterm_in_code_that_turns_it_into_another_error():
    with pytest.raises(SystemExit) as stopped, exit_on_stop_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:  # as Python does while it makes a class, before 3.12
            raise RuntimeError from error
    assert (stopped.value.code, signal.getsignal(signal.SIGTERM)) == (128 + signal.SIGTERM, signal.SIG_DFL)


@pytest.mark.parametrize(("command", "room"), [("transform", 1_000_000), ("transform", 10_000), ("package", 1_000_000)])
def test_a_full_disk(work, command, room):
    process = start(work, command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    report = process.communicate()[1]
    assert files_in(work / "out") == {"result": EARLIER}
    assert (process.returncode, "cannot be written" in report, "Traceback" in report) == (1, True, False)


@pytest.mark.parametrize("exists", [True, False])
def test_an_optimized_folder_that_fails_halfway(work, exists):
    model, output = LocalModel(str(work / "model")), work / "out/fast"
    if exists:
        output.mkdir()
    with pytest.raises(StartupError, match="cannot be written"):
        optimized.write(model, output, [work / "an-engine-that-is-gone"])
    assert sorted(path.name for path in (work / "out").rglob("*")) == ["fast"] * exists + ["result"]
    optimized.write(model, output, [])
    assert sorted(os.listdir(output)) == ["code", "sagemaker-hf.json", "weights.bin"]


def test_an_output_keeps_its_mode_and_may_be_a_link_or_a_pipe(work):
    (work / "in.csv").write_text("inputs\na\n")
    (work / "out/result").chmod(0o600)
    (work / "link").symlink_to(work / "out/result")
    run_cli("transform", "model", "in.csv", "--output", "link", cwd=work)
    assert files_in(work / "out") == {"result": "inputs,a\na,1\n"}
    assert (work / "out/result").stat().st_mode & 0o777 == 0o600
    assert run_cli("transform", "model", "in.csv", "--output", "/dev/stdout", cwd=work).stdout == "inputs,a\na,1\n"
