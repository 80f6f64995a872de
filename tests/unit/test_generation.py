import io

import pytest
import transformers
from PIL import Image

from tests.support import models
from tests.support.every_task import diffusion, upscaler
from tests.support.generation import GREEDY, events_of
from tests.support.media import file_of, in_base64, picture, tone
from tests.support.services import load_service

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
SEEING = SMALL | {"image_size": 32, "patch_size": 16}


@pytest.fixture(scope="module")
def writer():
    return load_service(models.from_hub(models.GENERATION))


@pytest.mark.parametrize("prompt", ["The harbour", "😀😀😀😀😀"])
def test_a_stream_adds_up_to_the_whole_answer(writer, prompt):
    response = writer.send({"inputs": prompt, "parameters": GREEDY, "stream": True})
    events, whole = events_of(response.body), writer.ask(prompt, return_full_text=False, **GREEDY)[0]["generated_text"]
    assert response.headers["content-type"] == "text/event-stream"
    assert "".join(event["token"]["text"] for event in events) == events[-1]["generated_text"] == whole
    assert [event["index"] for event in events] == list(range(1, 9))
    assert events[-1]["details"]["finish_reason"] == "length"


def test_stop_and_seed(writer):
    assert writer.ask("1, 2, 3,", stop=["5"], **GREEDY) == [{"generated_text": "1, 2, 3, 4, 5"}]
    first, again, other = (writer.ask("Once", seed=seed, max_new_tokens=12) for seed in (1, 1, 2))
    assert first == again != other


def test_generation_refusals(writer):
    assert "1024 tokens" in writer.refusal("word " * 1100, max_new_tokens=1)
    assert "chat template" in writer.refusal([{"role": "user", "content": "Hello"}])
    assert "num_beams" in writer.refusal("Once", stream=True, num_beams=2)
    assert "no_such" in writer.refusal("Once", stream=True, no_such=1)


@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("translation_en_to_de", "The house is small.", {"translation_text": "Das Haus ist kleine."}),
        ("text2text-generation", "What colour is the sky?", {"generated_text": "blue"}),
        (
            "summarization",
            "The door is open.",
            {
                "summary_text": "The door opens and the door closes to a window, causing the door to open again "
                "and causing a squeezing of the door."
            },
        ),
    ],
)
def test_sequence_tasks_have_the_defaults_of_4_57(load, task, text, expected):
    service = load(models.from_hub(models.SEQ2SEQ), HF_TASK=task)
    assert service.ask(text) == [expected]
    assert service.ask([text, text]) == service.pipeline([text, text], batch_size=2) == [expected] * 2
    streamed = events_of(service.send({"inputs": text, "stream": True}).body)[-1]
    assert [streamed["generated_text"]] == list(service.ask(text, num_beams=1)[0].values())
    assert streamed["details"]["finish_reason"] == "eos_token"


def saved(model, folder, processor="ViTImageProcessor", **options):
    model.eval().save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    models.save_image_processor(folder, processor, **options)
    return folder


def test_image_to_text(load, tmp_path):
    config = transformers.BlipConfig(text_config=SMALL | {"encoder_hidden_size": 32}, vision_config=SEEING)
    service = load(saved(transformers.BlipForConditionalGeneration(config), tmp_path, "BlipImageProcessor"))
    pixels = service.pipeline.image_processor(picture(), return_tensors="pt")
    ids = service.pipeline.model.generate(**pixels, max_new_tokens=4)[0]
    expected = [{"generated_text": models.tokenizer().decode(ids, skip_special_tokens=True)}]
    assert (service.description.task, service.ask(in_base64(picture()), max_new_tokens=4)) == (
        "image-to-text",
        expected,
    )


def test_visual_question_answering(load, tmp_path):
    model = transformers.ViltForQuestionAnswering(
        transformers.ViltConfig(**SEEING, num_labels=6, initializer_range=0.3)
    )
    service = load(saved(model, tmp_path))
    answers = service.ask({"image": in_base64(picture()), "question": "What is it?"}, top_k=2)
    inputs = {
        **models.tokenizer()("What is it?", return_tensors="pt"),
        **service.pipeline.image_processor(picture(), return_tensors="pt"),
    }
    scores, labels = model(**inputs).logits[0].sigmoid().topk(2)
    assert [answer["answer"] for answer in answers] == [f"LABEL_{label}" for label in labels.tolist()]
    assert [answer["score"] for answer in answers] == pytest.approx(scores.tolist(), abs=1e-3)
    assert "base64" in service.refusal({"image": "config.json", "question": "What is it?"})


def test_image_to_image(load, tmp_path):
    upscaler(tmp_path)
    service = load(tmp_path)
    response = service.send(file_of(picture()), "image/png", accept="image/jpeg")
    assert Image.open(io.BytesIO(response.body), formats=["JPEG"]).size == (64, 64)


def test_a_long_recording_is_read_to_its_end(load):
    service = load(models.from_hub(models.SPEECH))
    options = {"generate_kwargs": {"max_new_tokens": 4, "num_beams": 1, "language": "en"}}
    assert service.ask(in_base64(tone(31, 8000, 2)), **options).keys() == {"text"}
    long = service.send({"inputs": in_base64(tone(31, 8000, 2)), "parameters": options})
    assert long.usage.spent["GENERATED_TOKENS"] > 4
    assert service.pipeline(tone(), **options) == service.ask(in_base64(tone()), **options)


def test_text_to_image(load, tmp_path):
    diffusion(tmp_path)
    service, parameters = load(tmp_path), {"num_inference_steps": 2, "seed": 1, "width": 16, "height": 8}
    response = service.send({"inputs": "a kite", "parameters": parameters}, accept="image/png")
    assert Image.open(io.BytesIO(response.body), formats=["PNG"]).size == (16, 8)
    assert service.ask("a kite", **parameters) == in_base64(response.body)
    for costly, setting in [({"width": 8192, "height": 8192}, "PIXELS"), ({"num_images_per_prompt": 999}, "MAX_BEAMS")]:
        response = service.send({"inputs": "a kite", "parameters": parameters | costly})
        assert (response.status, setting in response.body.decode()) == (413, True)
    assert "num_inference_steps" in service.refusal("a kite", num_inference_steps=10**6)
    assert "callback" in service.refusal("a kite", callback="print")
