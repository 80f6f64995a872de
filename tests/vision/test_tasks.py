"""Each task on pictures gives what its pipeline gives."""

import base64
import io
import json
import re
from pathlib import Path

import av
import numpy as np
import pytest
import transformers

from sagemaker_hf_inference.codecs.json_format import write_json
from tests.support import every_task, models
from tests.support.clients import client_for
from tests.support.faulty_folders import edit_json
from tests.support.media import in_base64, picture
from tests.support.services import close_to, load_service
from tests.unit.test_every_task_over_http import (  # noqa: F401  (they run on this module's cases too)
    test_hugging_faces_client_gets_the_documented_type,
    test_the_openapi_document_is_true,
)
from tests.unit.test_statuses import (  # noqa: F401  (likewise)
    test_an_unknown_parameter_is_refused_and_the_pipelines_own_are_known,
    test_no_input_gives_a_500,
    test_no_parameter_gives_a_500,
)
from tests.vision.cases import CASES, film

IN_OTHER_TESTS = {
    "sparse-embeddings",
    "text2text-generation",
    "translation_en_to_de",
    "text-to-image",
    "image-to-image",
}
OTHER_NAMES = {"sentence-similarity", "sentence-ranking"}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    CASES[request.param].save(folder := tmp_path_factory.mktemp("case"))
    return CASES[request.param], load_service(folder, HF_TASK=request.param.partition(",")[0])


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    with client_for(request.param, CASES[request.param], tmp_path_factory.mktemp("case")) as client:
        yield request.param.partition(",")[0], CASES[request.param], client


def opened(inputs):
    """The inputs as a program would hand them to the pipeline."""
    if isinstance(inputs, dict):
        return {name: opened(value) for name, value in inputs.items()}
    if isinstance(inputs, list):
        return list(map(opened, inputs))
    return picture() if inputs == every_task.IMAGE else inputs


def test_the_answer_is_the_pipelines(case, tmp_path):
    case, service = case
    task, inputs = service.description.task, opened(case.inputs)
    if task == "video-classification":
        Path(inputs := str(tmp_path / "film.mp4")).write_bytes(base64.b64decode(case.inputs))
    stock = transformers.pipeline(task, service.pipeline.model.name_or_path)
    expected = json.loads(write_json(stock(inputs, **case.parameters)))
    assert all(expected.values()) if isinstance(expected, dict) else expected
    assert service.ask(case.inputs, **case.parameters) == close_to(expected)


def test_the_real_detr_needs_no_task(load):
    folder = models.from_hub("facebook/detr-resnet-50")
    expected = transformers.pipeline("object-detection", str(folder))(picture(), threshold=0)
    assert load(folder).ask(every_task.IMAGE, threshold=0) == close_to(expected)


def test_torchvision_changes_no_pixel_by_being_there(load, tmp_path):
    service = every_task.load_case(load, "image-classification", tmp_path)
    by_pillow = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)
    pixels = [
        one(picture(size=(99, 77)), return_tensors="pt").pixel_values
        for one in (service.pipeline.image_processor, by_pillow)
    ]
    assert pixels[0].equal(pixels[1])


def test_a_model_from_version_4_reads_a_videos_first_frames(load, tmp_path):
    (case := CASES["video-classification"]).save(tmp_path)
    edit_json(tmp_path / "config.json", transformers_version="4.57.0")
    service = load(tmp_path)
    with av.open(io.BytesIO(base64.b64decode(case.inputs))) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    logits = service.pipeline.model(**service.pipeline.image_processor(frames[:4], return_tensors="pt")).logits
    assert service.ask(case.inputs)[0]["score"] == pytest.approx(logits.softmax(-1).max().item(), abs=1e-6)
    assert "fewer than the 12 frames" in service.refusal(case.inputs, frame_sampling_rate=3)


def test_every_task_in_the_manual_has_a_model():
    rows = (Path(__file__).parents[2] / "docs/tasks.md").read_text().splitlines()
    named = {name for row in rows if row.count("|") == 4 for name in re.findall(r"`([a-z][\w-]+)`", row.split("|")[1])}
    tested = {name.partition(",")[0] for name in (*CASES, *every_task.CASES)}
    assert named - {"candidate_labels", "diffusers"} == tested | IN_OTHER_TESTS | OTHER_NAMES


@pytest.mark.parametrize(
    ("container", "codec"),
    [("webm", "libvpx-vp9"), *((name, "mpeg4") for name in ("mp4", "matroska", "avi", "mpegts"))],
)
def test_frames_come_from_all_through_a_video_in_any_container(load, tmp_path, container, codec):
    CASES["video-classification"].save(tmp_path)
    service, data = load(tmp_path), film(container, codec)
    with av.open(io.BytesIO(data)) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    pixels = service.pipeline.video_processor(frames, num_frames=4, do_sample_frames=True, return_tensors="pt")
    best = service.pipeline.model(**pixels).logits.softmax(-1).max().item()
    assert service.ask(in_base64(data))[0]["score"] == pytest.approx(best, abs=1e-6)
