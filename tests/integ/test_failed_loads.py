"""What the log says of a load that is slow, or that fails where nothing expected it to."""

from tests.support.models import with_script

ECHO = "def predict_fn(data, model): return data\n"


def test_an_exception_outside_any_hook_is_reported_as_itself(serve, tmp_path):
    script = f"""{ECHO}
from sagemaker_hf_inference.handler import loading
def load_fn(folder):
    loading.describe = lambda script, hooks, task, *_: task.no_such_member
"""
    server = serve(with_script(tmp_path, script), "--workers", 1, wait=False)
    assert server.process.wait(120) == 1
    assert "no attribute 'no_such_member'" in server.log
    assert "lack of memory" not in server.log


def test_a_slow_load_that_succeeds_logs_no_stack(serve, tmp_path):
    model = with_script(tmp_path, f"{ECHO}import time\ndef load_fn(folder): time.sleep(1.2)")
    log = serve(model, "--workers", 1, MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS=1).log
    assert "still loading" in log
    assert "in load_fn" not in log
