import errno
import io
import socket
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import hub
from sagemaker_hf_inference.models.source import fetch
from tests.support.models import SENTIMENT, with_script


def archive(path, files, links=()):
    with tarfile.open(path, "w:gz") as tar:
        for name, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
        for name in files:
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    return str(path)


def test_an_archive_with_a_wrapping_folder_is_served_from_that_folder(tmp_path):
    source = archive(tmp_path / "model.tar.gz", ["._mine", "mine/config.json", "mine/code/inference.py"])
    model = fetch(source, Settings(), tmp_path)
    assert (Path(model.folder).name, model.script) == ("mine", f"{model.folder}/code/inference.py")


@pytest.mark.parametrize("how", ["absolute", "dots", "link"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, how):
    outside = tmp_path / "outside"
    name = {"absolute": str(outside), "dots": "../outside", "link": "up/outside"}[how]
    with pytest.raises(StartupError, match="is refused"):
        fetch(archive(tmp_path / "model.tar.gz", [name], [("up", "..")] * (how == "link")), Settings(), tmp_path)
    assert not outside.exists()


def test_the_code_flag_comes_before_the_models_own_script(tmp_path):
    model, other = with_script(tmp_path / "model", ""), with_script(tmp_path / "other", "")
    assert fetch(str(model), Settings(code=str(other / "code")), tmp_path).script == str(other / "code/inference.py")


def test_a_script_from_the_hub_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "download", lambda *_: with_script(tmp_path, ""))
    with pytest.raises(StartupError, match="HF_TRUST_REMOTE_CODE"):
        fetch("someone/model", Settings(), tmp_path)
    assert fetch("someone/model", Settings(trust_remote_code=True), tmp_path).script


def test_a_hub_id_gives_a_folder_with_weights(tmp_path):
    assert Path(fetch(SENTIMENT, Settings(), tmp_path).folder, "model.safetensors").is_file()


@pytest.mark.parametrize(("has_torch", "weights"), [(True, "model.safetensors"), (False, "tf_model.h5")])
def test_only_one_set_of_weights_is_downloaded(has_torch, weights):
    names = ["config.json", "model.safetensors", "pytorch_model.bin", "tf_model.h5", "rust_model.ot", "onnx/model.onnx"]
    assert hub.files_to_load(names, has_torch=has_torch) == ["config.json", weights]


def test_a_file_that_is_deleted_while_the_folder_is_read_does_not_stop_start_up(tmp_path, monkeypatch):
    (tmp_path / "lock").touch()
    read_bytes = Path.read_bytes

    def deleted_first(path):
        (tmp_path / "lock").unlink(missing_ok=True)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", deleted_first)
    assert fetch(str(tmp_path), Settings(), tmp_path).folder == str(tmp_path)
    assert not (tmp_path / "lock").exists()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StartupError, match="no folder or archive at"):
        fetch(str(tmp_path / "absent"), Settings(), tmp_path)


def test_a_full_disk_is_not_blamed_on_the_hub(monkeypatch, tmp_path):
    def download(*_, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(StartupError, match=r"No space left on device\. Make room"):
        hub.download(SENTIMENT, Settings())


def test_only_a_network_error_falls_back_to_the_cached_copy(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "files_to_load", lambda *_, **__: ["config.json", "vocab.txt"])
    folder = hub.download(SENTIMENT, Settings())
    assert folder.is_relative_to(tmp_path) and (folder / "vocab.txt").exists()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(hub, "HfApi", partial(hub.HfApi, f"http://127.0.0.1:{deaf.getsockname()[1]}"))
        assert hub.download(SENTIMENT, Settings()) == folder
    assert "The Hub did not answer" in caplog.text
    monkeypatch.setattr(hub, "HfApi", None)
    with pytest.raises(TypeError):
        hub.download(SENTIMENT, Settings())


def test_a_python_built_without_lzma_will_do():
    source = "import sys; sys.modules['_lzma'] = None; import sagemaker_hf_inference.models.source"
    subprocess.run([sys.executable, "-c", source], check=True)
