"""Commands that read and write files, run in the tests' own process and folder."""

import csv
import io
import logging
import shlex
from pathlib import Path

from sagemaker_hf_inference.cli.main import app
from sagemaker_hf_inference.core import logs

ECHO = """
    def load_fn(model_dir): pass
    def predict_fn(data, model): return {"read": data["inputs"]}
"""


class Commands:
    def __init__(self, folder, monkeypatch, caplog):
        self._monkeypatch = monkeypatch
        monkeypatch.chdir(folder)
        monkeypatch.setattr(logs, "configure", lambda *_: caplog.set_level(logging.WARNING))

    def run(self, line, **environ):
        with self._monkeypatch.context() as patch:
            for name, value in environ.items():
                patch.setenv(name, value)
            app(shlex.split(line), standalone_mode=False)

    def refusal(self, line, **environ):
        try:
            self.run(line, **environ)
        except SystemExit as refused:
            return str(refused.code)
        raise AssertionError(f"{line} was not refused")


def column_of(path, name):
    return [row[name] for row in csv.DictReader(io.StringIO(Path(path).read_text("utf-8-sig")))]
