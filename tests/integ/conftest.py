import subprocess
import sys

import pytest

from tests.support import models, reference


@pytest.fixture(scope="session")
def traced(tmp_path_factory):
    """The fixed-shape example's folder for a tiny classifier, and that classifier's own pipeline."""
    folder = tmp_path_factory.mktemp("traced")
    models.tiny("BertForSequenceClassification", folder / "original")
    command = [sys.executable, models.EXAMPLES / "fixed-shape/compile.py", folder / "original", folder / "traced"]
    subprocess.run(command, check=True)
    return folder / "traced", reference.pipeline("text-classification", folder / "original")
