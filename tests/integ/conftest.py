import subprocess
import sys

import pytest

from tests.support import models


@pytest.fixture(scope="session")
def traced(tmp_path_factory):
    """The fixed-shape example's folder for a tiny classifier, and that classifier's own pipeline."""
    import transformers

    folder = tmp_path_factory.mktemp("traced")
    models.tiny("BertForSequenceClassification", folder / "original")
    command = [sys.executable, models.EXAMPLES / "fixed-shape/compile.py", folder / "original", folder / "traced"]
    subprocess.run(command, check=True)
    return folder / "traced", transformers.pipeline("text-classification", str(folder / "original"))
