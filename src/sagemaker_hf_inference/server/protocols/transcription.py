"""OpenAI's calls and replies for speech: a form with a recording in, and text, JSON or subtitles out."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.codecs import http_body
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import value_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols.invocations import Written, body_with, members_of

_FORMS = ("json", "text", "verbose_json", "srt", "vtt")
_GRANULARITIES = "timestamp_granularities[]"
_KNOWN = ("file", "model", "language", "prompt", "response_format", "temperature", "stream", _GRANULARITIES)
_TIMESTAMPS = {"segment": True, "word": "word"}


@dataclass
class TranscriptionCall:
    model: str
    task: str
    form: str
    language: str | None
    granularities: list[str]  # each takes a request


def read_call(body: bytes, content_type: str, task: str, settings: Settings) -> tuple[list[bytes], TranscriptionCall]:
    """`task` is transcribe or translate."""
    if (header := MediaType.parse(content_type)).name != "multipart/form-data":
        raise InferenceError('Send a multipart form, with the recording in the field "file".', 415)
    fields = http_body.read_multipart(body, header, settings)
    if "file" not in fields:
        raise InferenceError('The form needs the recording in the field "file".')
    recording = json.dumps(base64.b64encode(fields.pop("file").content).decode())
    given = {name: text for name, field in fields.items() if (text := decode_text(field.content).strip())}
    refused = [name for name in given if name not in _KNOWN]
    if given.get("stream", "").lower() == "true":
        refused.append("stream")
    if refused:
        raise InferenceError(f'"{refused[0][:40]}" is not supported. Leave it out.')
    if (form := given.get("response_format", "json")) not in _FORMS:
        raise InferenceError(f'"response_format" must be one of {", ".join(_FORMS)}.')
    granularities = sorted(set(given.get(_GRANULARITIES, "segment").split(",")))
    if not set(granularities) <= _TIMESTAMPS.keys() or (form != "verbose_json" and granularities != ["segment"]):
        raise InferenceError('"timestamp_granularities" takes word and segment, and only with verbose_json.')

    parameters = _parameters(given, task) | ({"return_language": True} if form == "verbose_json" else {})
    timed = [{}] if form in ("json", "text") else [{"return_timestamps": _TIMESTAMPS[one]} for one in granularities]
    bodies = [body_with(recording, members_of(parameters | timestamps)) for timestamps in timed]
    return bodies, TranscriptionCall(given.get("model", ""), task, form, given.get("language"), granularities)


def _parameters(given: dict[str, str], task: str) -> dict[str, Any]:
    try:
        temperature = float(given.get("temperature", 0))
    except ValueError:
        temperature = -1
    if not 0 <= temperature <= 1:
        raise InferenceError('"temperature" must be a number from 0 to 1.')
    options = {"language": given.get("language"), "temperature": temperature, "task": task == "translate" and task}
    parameters = {"prompt": given.get("prompt"), "generate_kwargs": {name: one for name, one in options.items() if one}}
    return {name: value for name, value in parameters.items() if value}


def write_answer(bodies: list[bytes], call: TranscriptionCall, seconds: float) -> Written:
    answers: list[Any] = [{"text": one} if isinstance(one, str) else one for one in map(value_in, bodies)]
    try:
        text = answers[0]["text"].strip()
        timed = [] if call.form in ("json", "text") else [_spans(answer["chunks"], seconds) for answer in answers]
    except (LookupError, TypeError, AttributeError, ValueError):
        raise InferenceError(
            f"{call.model} gave no transcript in this form. Serve a speech recognition model."
        ) from None
    if call.form == "json":
        return write_json({"text": text}), {}
    if call.form == "verbose_json":
        heard = next((chunk["language"] for chunk in answers[0]["chunks"] if chunk.get("language")), call.language)
        verbose = {"task": call.task, "language": heard, "duration": round(seconds, 2), "text": text}
        return write_json(verbose | _timings(dict(zip(call.granularities, timed, strict=True)))), {}
    written = f"{text}\n" if call.form == "text" else _subtitles(timed[0], call.form)
    kind = "vtt" if call.form == "vtt" else "plain"
    return written.encode(errors="replace"), {"content-type": f"text/{kind}; charset=utf-8"}


_Span = tuple[float, float, str]


def _spans(chunks: list[dict[str, Any]], seconds: float) -> list[_Span]:
    """Each chunk's start, end and text. Whisper leaves out the end of one that the recording cuts short."""
    spans = []
    for chunk in chunks:
        start, end = chunk["timestamp"]
        start = float(start or 0)
        if chunk["text"].strip():
            spans.append((start, max(start, round(seconds, 2) if end is None else float(end)), chunk["text"]))
    return spans


def _timings(spans: dict[str, list[_Span]]) -> dict[str, Any]:
    timings: dict[str, Any] = {}
    if "segment" in spans:
        numbered = enumerate(spans["segment"])
        timings["segments"] = [
            {"id": n, "start": start, "end": end, "text": text} for n, (start, end, text) in numbered
        ]
    if "word" in spans:
        timings["words"] = [{"word": text.strip(), "start": start, "end": end} for start, end, text in spans["word"]]
    return timings


def _subtitles(spans: list[_Span], form: str) -> str:
    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, (start, end, text) in enumerate(spans, 1):
        line = " ".join(text.split())  # a blank line would end the cue
        if form == "vtt":
            line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            cues.append(f"{_clock(start, '.')} --> {_clock(end, '.')}\n{line}\n\n")
        else:
            cues.append(f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{line}\n\n")
    return "".join(cues)


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
