import atexit
import gc
import os
import socket
import tempfile

import pytest
from hypothesis import settings as hypothesis_settings

import sagemaker_hf_inference  # noqa: F401  (switches telemetry off before any library is imported)
from tests.support import servers

_NOT_INHERITED = ("SAGEMAKER_", "MMS_", "AWS_", "HF_TASK", "HF_MODEL_", "OTEL_", "LANGSMITH_", "LANGCHAIN_")
for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
    del os.environ[name]
# No test, nor a process that one starts, can reach AWS: every service's endpoint is a port where nothing can listen.
_closed_port = socket.socket()
_closed_port.bind(("127.0.0.1", 0))
atexit.register(_closed_port.close)
os.environ.update(
    OMP_WAIT_POLICY="PASSIVE",  # a thread that spins while it waits takes a core from the other test processes
    OMP_NUM_THREADS="1",  # in this process; a server's workers set their own
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_closed_port.getsockname()[1]}",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis_settings.load_profile("seeded")

# With torch and transformers imported, a full collection takes half a second, and loading a tokenizer sets off several.
gc.set_threshold(200_000)


def pytest_configure(config):
    """Give the run one cache of compiled engines, which all its processes share."""
    if hasattr(config, "workerinput"):
        os.environ["SAGEMAKER_HF_CACHE"] = config.workerinput["cache"]
        return
    cache = tempfile.TemporaryDirectory(prefix="engines-")
    config.add_cleanup(cache.cleanup)
    os.environ["SAGEMAKER_HF_CACHE"] = cache.name


def pytest_collection_modifyitems(items):
    """Run these first. Once a process has had a generator, OpenVINO's compiler needs a new Python for each encoder."""
    first = ("test_engines.py", "test_precision.py", "test_adapter_engines.py", "test_packed_graphs.py", "test_int8.py")
    items.sort(key=lambda item: item.path.name not in first)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["cache"] = os.environ["SAGEMAKER_HF_CACHE"]


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Free what the last module left, and keep what has been imported out of later collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", params=["native", pytest.param("mms", marks=servers.needs_mms)])
def server_kind(request):
    return request.param


@pytest.fixture(scope="session")
def one_server_kind():
    """The images' server if it can run. It is for tests of slow models, where the server makes no difference."""
    return "mms" if servers.HAS_MMS else "native"


@pytest.fixture
def serve(server_kind):
    """Starts servers of each kind, and stops them after the test."""
    started = []

    def start(model, *flags, wait=True, **environ):
        started.append(servers.Server(model, "--server", server_kind, *flags, **environ))
        return started[-1].wait_until_healthy() if wait else started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def load(monkeypatch):
    """Loads a HandlerService in this process, and undoes what that does to the process."""
    from tests.support.services import loader

    with loader(monkeypatch) as load_service:
        yield load_service


@pytest.fixture
def gpu(monkeypatch):
    """A fake GPU, on which every torch model then seems to be."""
    from tests.support.fake_cuda import FakeCuda

    return FakeCuda(monkeypatch)
