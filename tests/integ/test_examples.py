from tests.support.models import EXAMPLES, QUESTIONS, SENTIMENT


def test_question_answering(serve):
    server = serve(QUESTIONS, "--code", EXAMPLES / "question-answering/code", "--workers", 1)
    asked = {"question": "Who keeps the bees?", "context": "The bees are kept by the baker, behind the mill."}
    assert server.invoke({"inputs": asked}).json() == "the baker"


def test_postprocess_only(serve):
    server = serve(SENTIMENT, "--code", EXAMPLES / "postprocess-only/code", "--workers", 1)
    assert server.invoke({"inputs": ["Superb.", "Dreadful.", ""]}).json() == ["positive", "negative", "unsure"]
