"""Write what SageMaker's data capture would, from AWS's description of it."""

import base64
import json
import uuid


def event(request, answer, content_type="application/json", accept="application/json", **about):
    """A request or an answer is bytes, or a value for JSON. With no answer, only inputs were captured."""

    def side(mode, content, kind):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        encoding = {"application/json": "JSON", "text/csv": "CSV"}.get(kind, "BASE64")
        text = (base64.b64encode(data) if encoding == "BASE64" else data).decode()
        return {"observedContentType": kind, "mode": mode, "data": text, "encoding": encoding}

    sides = {"endpointInput": side("INPUT", request, content_type)}
    sides |= {} if answer is None else {"endpointOutput": side("OUTPUT", answer, accept)}
    about = {"eventId": str(uuid.uuid4()), "inferenceTime": "2026-03-02T10:00:00Z"} | about
    return {"captureData": sides, "eventMetadata": about, "eventVersion": "0"}


def as_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def write_capture(folder, events, in_a_file=50):
    hour = folder / "reviews/AllTraffic/2026/03/02/10"
    hour.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(events), in_a_file):
        (hour / f"{start:06}.jsonl").write_text(as_lines(events[start : start + in_a_file]))
    return folder
