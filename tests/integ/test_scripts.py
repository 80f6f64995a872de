"""Batch jobs, streams and requirements, on both servers."""

from tests.support.models import with_script, write_wheel
from tests.support.servers import Server, eventually

UPPER = (
    "def load_fn(model_dir): return lambda texts: [t.upper() for t in texts] if type(texts) is list else texts.upper()"
)


def test_a_batch_job(serve, tmp_path):
    job = {"SAGEMAKER_BATCH": "True", "SAGEMAKER_MAX_PAYLOAD_IN_MB": 60, "SAGEMAKER_HF_BAD_RECORDS": "report"}
    server = serve(with_script(tmp_path, UPPER), "--workers", 2, **job)
    expected = {"MaxConcurrentTransforms": 1, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 60}
    assert server.client.get("/execution-parameters").json() == expected
    lines = server.invoke(content='{"inputs": "a"}\n\n{"inputs":\n{"inputs": "b"}\n').text.splitlines()
    assert [line[:8] for line in lines] == ['"A"', '{"error"', '{"error"', '"B"']
    rows = server.invoke(content="a\n\nb\n", headers={"Content-Type": "text/csv", "Accept": "text/csv"}).text
    assert rows == 'A\r\n""\r\nB\r\n'


def test_a_job_of_single_records_is_asked_for_enough_to_fill_a_batch(tmp_path):
    job = {"SAGEMAKER_BATCH": "True", "SAGEMAKER_MAX_PAYLOAD_IN_MB": 10, "SAGEMAKER_BATCH_STRATEGY": "SingleRecord"}
    with Server(with_script(tmp_path, UPPER), "--workers", 1, **job) as server:
        assert server.client.get("/execution-parameters").json()["MaxConcurrentTransforms"] == 10


def test_an_iterator_streams_until_its_caller_leaves(serve, tmp_path):
    source = """
        import time
        def load_fn(model_dir): pass
        def transform_fn(model, body, content_type, accept):
            try:
                for number in range(int(body)):
                    yield f"{number},"
                    time.sleep(0.01)
            finally:
                print("closed at", "the end" if number == int(body) - 1 else "its caller's wish")
    """
    server = serve(with_script(tmp_path, source), "--workers", 1)
    with server.client.stream("POST", "/invocations", json=100_000) as reply:
        assert next(reply.iter_text()).startswith("0,")
    eventually(lambda: "its caller's wish" in server.log)
    assert server.invoke(3).text == "0,1,2,"


def test_requirements_are_installed_once_for_an_endpoint_handler(serve, tmp_path):
    (tmp_path / "requirements.txt").write_text(f"./{write_wheel(tmp_path).name}")
    (tmp_path / "handler.py").write_text(
        "import greeting\nclass EndpointHandler:\n  def __init__(self, path): pass\n"
        "  def __call__(self, data): return [greeting.WORD, data['inputs']]"
    )
    before = sorted(tmp_path.rglob("*"))
    server = serve(tmp_path, "--workers", 2, SAGEMAKER_PROGRAM="handler.py")
    assert server.invoke({"inputs": "you"}).json() == ["hello", "you"]
    assert server.log.count("Successfully installed greeting") == 1
    assert sorted(tmp_path.rglob("*")) == before
