"""OpenAI's routes for speech: a form with a recording in, and text, JSON or subtitles out."""

import base64
import json
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from sagemaker_hf_inference.codecs import http_body
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.server.calls import Body, Call, body_with, members_of, offload, reply_from
from sagemaker_hf_inference.server.protocols.openai import OpenAIError
from sagemaker_hf_inference.server.routes import Route

_MULTIPART, _TASK = "multipart/form-data", "automatic-speech-recognition"
_GRANULARITIES = "timestamp_granularities[]"


class SpeechForm(Body, rename={"granularities": _GRANULARITIES}):
    file: Annotated[bytes, msgspec.Meta(description="the recording")]
    model: str = ""
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0
    stream: bool = False
    granularities: list[Literal["segment", "word"]] = msgspec.field(default_factory=lambda: ["segment"])

    def __post_init__(self) -> None:
        if self.stream:
            raise InferenceError('"stream" is not supported. Leave it out.')
        if self.granularities != ["segment"] and self.response_format != "verbose_json":
            raise InferenceError('"timestamp_granularities" takes word and segment, and only with verbose_json.')

    @property
    def is_timed(self) -> bool:
        return self.response_format not in ("json", "text")


class Segment(msgspec.Struct):
    id: int
    start: float
    end: float
    text: str


class Transcript(msgspec.Struct):
    text: str


@Route(
    "POST", ["/v1/audio/transcriptions", "/v1/audio/translations"], "Write down speech, as OpenAI does",
    SpeechForm, Transcript, OpenAIError, per_model=True, suits=lambda model: model.task == _TASK,
    body_media_type=_MULTIPART,
)  # fmt: skip
async def transcribe(call: Call) -> Response:
    task, body = "translate" if call.path.endswith("/translations") else "transcribe", await call.body()
    bodies, form = await offload(len(body), read_form, body, call.headers.get("content-type", ""), task, call.settings)
    call.choose(form.model)
    if call.description.task not in (None, _TASK):
        raise InferenceError(f"{call.model.name} does not transcribe. Serve a speech recognition model for this route.")
    responses = await call.invoke_all(bodies)
    seconds = round(responses[0].usage.spent.get(Limit.AUDIO_SECONDS.name, 0), 2)
    return await reply_from(responses, _write, form, task, call.model.name, seconds)


def read_form(body: bytes, content_type: str, task: str, settings: Settings) -> tuple[list[bytes], SpeechForm]:
    """A body for the model for each kind of timestamp, and the form without its recording."""
    if (header := MediaType.parse(content_type)).name != _MULTIPART:
        raise InferenceError('Send a multipart form, with the recording in the field "file".', 415)
    parts = http_body.read_multipart(body, header, settings)
    fields: dict[str, Any] = {"file": parts.pop("file").content} if "file" in parts else {}
    fields |= {name: decode_text(part.content).strip() or None for name, part in parts.items()}
    if fields.get(_GRANULARITIES):
        fields[_GRANULARITIES] = sorted(set(fields[_GRANULARITIES].split(",")))
    with suppress(KeyError, TypeError, ValueError):  # people type .5, which JSON does not know
        fields["temperature"] = float(fields["temperature"])
    form = convert(fields, SpeechForm, strict=False)
    options = {"language": form.language, "temperature": form.temperature, "task": task == "translate" and task}
    parameters = {
        "prompt": form.prompt,
        "generate_kwargs": {name: value for name, value in options.items() if value},
        "return_language": form.response_format == "verbose_json",
    }
    recording, form.file = json.dumps(base64.b64encode(form.file).decode()), b""
    timed = ({"return_timestamps": "word" if one == "word" else form.is_timed} for one in form.granularities)
    given = ({name: value for name, value in (parameters | one).items() if value} for one in timed)
    return [body_with(recording, members_of(one)) for one in given], form


def _write(answers: list[Any], form: SpeechForm, task: str, model: str, seconds: float) -> Any:
    answers = [{"text": one} if isinstance(one, str) else one for one in answers]
    try:
        text = answers[0]["text"].strip()
        timed = [_segments(answer["chunks"], seconds) if form.is_timed else [] for answer in answers]
    except (LookupError, TypeError, AttributeError, ValueError):
        raise InferenceError(f"{model} gave no transcript in this form. Serve a speech recognition model.") from None
    if form.response_format == "json":
        return Transcript(text)
    if form.response_format == "verbose_json":
        heard = next((chunk["language"] for chunk in answers[0]["chunks"] if chunk.get("language")), form.language)
        verbose = {"task": task, "language": heard, "duration": seconds, "text": text}
        if "segment" in form.granularities:
            verbose["segments"] = timed[0]
        if "word" in form.granularities:
            verbose["words"] = [{"word": one.text.strip(), "start": one.start, "end": one.end} for one in timed[-1]]
        return verbose
    is_vtt = form.response_format == "vtt"
    written = _subtitles(timed[0], is_vtt=is_vtt) if form.is_timed else f"{text}\n"
    content_type = f"text/{'vtt' if is_vtt else 'plain'}; charset=utf-8"
    return Response(200, written.encode(errors="replace"), {"content-type": content_type})


def _segments(chunks: list[dict[str, Any]], seconds: float) -> list[Segment]:
    """Whisper leaves out the end of a chunk that the recording cuts short."""
    segments: list[Segment] = []
    for chunk in chunks:
        start, end = chunk["timestamp"]
        start, end = float(start or 0), seconds if end is None else float(end)
        if chunk["text"].strip():
            segments.append(Segment(len(segments), start, max(start, end), chunk["text"]))
    return segments


def _subtitles(segments: list[Segment], *, is_vtt: bool) -> str:
    cues = ["WEBVTT\n\n"] if is_vtt else []
    for one in segments:
        line = " ".join(one.text.split())  # a blank line would end the cue
        if is_vtt:
            line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            cues.append(f"{_clock(one.start, '.')} --> {_clock(one.end, '.')}\n{line}\n\n")
        else:
            cues.append(f"{one.id + 1}\n{_clock(one.start, ',')} --> {_clock(one.end, ',')}\n{line}\n\n")
    return "".join(cues)


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
