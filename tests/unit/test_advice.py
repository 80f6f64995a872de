"""What an error advises works when it is followed, and a length that is asked for counts."""

import json
import re

import pytest
import transformers

from tests.support import models
from tests.support.every_task import CASES, SOUND, load_case
from tests.support.faulty_folders import edit_json

pytestmark = pytest.mark.slow

LONG = "Rain fell on the valley for most of that week. " * 180
SHORT = {"max_new_tokens": 2}
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}


def follow(service, inputs, **parameters):
    """Send a request that is refused, and then as each refusal says, up to twice."""
    message = service.refusal(inputs, **parameters)
    for _ in range(2):
        if named := re.search(r'or set ((?:"\w+": \w+(?:, )?)+)', message):
            parameters |= json.loads(f"{{{named[1]}}}")
        elif named := re.search(r'needs a "(\w+)", such as (.+)\.$', message):
            parameters[named[1]] = json.loads(named[2])
        else:
            named = re.search(r'[Ll]eave out "(\w+)"', message) or re.search(
                r"""["'](\w+)["'].*[Ll]eave it out""", message
            )
            del parameters[named[1]]
        response = service.send({"inputs": inputs, "parameters": parameters})
        if response.status == 200:
            return json.loads(response.body)
        message = json.loads(response.body)["message"]
    raise AssertionError(message)


def test_an_article_is_truncated_though_its_tokenizer_was_saved_with_no_limit(load, tmp_path):
    sizes = {f"{part}_{name}": 4 for part in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    model = models.tiny(
        "BartForConditionalGeneration", tmp_path, decoder_layers=1, max_position_embeddings=1024, **sizes
    )
    edit_json(
        tmp_path / "tokenizer_config.json",
        model_max_length=int(1e30),
        model_input_names=["input_ids", "attention_mask"],
    )
    options = SHORT | {"num_beams": 1}
    (answer,) = follow(load(tmp_path, HF_TASK="summarization", **ON_TORCH), LONG, return_tensors=True, **options)
    ids = models.tokenizer()(LONG, truncation=True, max_length=1024, return_tensors="pt").input_ids
    assert answer["summary_token_ids"] == model.generate(ids, **options)[0].tolist()


@pytest.mark.parametrize(
    ("case", "inputs", "parameters"),
    [
        ("text-generation", LONG, {}),
        ("text-generation", LONG, SHORT | {"truncation": True}),
        ("text-generation", LONG * 30, SHORT),
        ("text-generation", "a " * 290, {"max_new_tokens": 400}),
        ("text-generation", "a " * 290, {"max_new_tokens": 40}),
        ("text-generation", "Once", SHORT | {"no_such": 1}),
        ("summarization", LONG * 5, SHORT),
        ("text-classification", LONG, {"truncation": False}),
        ("text-classification", "Once", {"stream": True}),
        ("question-answering", {"question": "Who? " * 45, "context": LONG[:900]}, {}),
        ("automatic-speech-recognition", SOUND, {"prompt": "Oslo"}),
        ("automatic-speech-recognition, Whisper", SOUND, {"no_speech_threshold": 0.6, "num_beams": 1, **SHORT}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_advice_that_is_followed_gets_an_answer(load, tmp_path, case, inputs, parameters):
    limit = {"SAGEMAKER_HF_MAX_SEQUENCE_LENGTH": "999"} if case == "summarization" else {}  # as T5 has none
    assert follow(load_case(load, case, tmp_path, **limit), inputs, **parameters)


@pytest.mark.parametrize(
    "script", ["", "def predict_fn(data, model): return model(data['inputs'], **data['parameters'])"]
)
@pytest.mark.parametrize("case", ["summarization", "text-generation"])
def test_max_length_bounds_the_answer(load, tmp_path, case, script):
    CASES[case].save(tmp_path)
    service = load(models.with_script(tmp_path, script), HF_TASK=case, **ON_TORCH)
    (answer,) = service.ask("Once upon", max_length=12, do_sample=False, return_tensors=True)
    assert [len(ids) for ids in answer.values()] == [12]


def test_a_summary_of_twelve_tokens_is_that_of_generate(load):
    folder = models.from_hub(models.SEQ2SEQ)
    words, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder),
    )
    options = {"max_length": 12, "min_length": 2, "num_beams": 1, "no_repeat_ngram_size": 3}
    ids = model.generate(**words(f"summarize: {LONG[:200]}", return_tensors="pt"), **options)[0]
    answer = load(folder, HF_TASK="summarization").ask(LONG[:200], **options)
    assert answer == [{"summary_text": words.decode(ids, skip_special_tokens=True)}]


def test_languages_that_a_model_would_pass_over_are_refused(load):
    service = load(models.from_hub(models.SEQ2SEQ), HF_TASK="translation", **ON_TORCH)
    assert follow(service, "The house is small.", tgt_lang="fr") == [{"translation_text": "Das Haus ist kleine."}]
