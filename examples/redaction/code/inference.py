"""Take e-mail addresses and long numbers out of answers, and out of streams before any part of them has left."""

import re
from collections.abc import Iterator

CHAT_HOOKS = True  # a chat call reaches the hook as a stream too
BATCH_HOOKS = True  # the hook keeps nothing in a global, so many streams may pass through it at once

PRIVATE = re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+|\d{6,}")
LAST_WORD = re.compile(r"(?<!\S)\S*\Z")


def postprocess_fn(prediction, accept):
    if isinstance(prediction, Iterator):
        return redacted_stream(prediction), "text/event-stream"
    return redacted(prediction)


def redacted(value):
    """Only the texts of a whole answer, since a list of its tokens would spell out what they hide."""
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if isinstance(value, dict):
        return {name: redacted(value[name]) for name in ("generated_text", "role", "content") if name in value}
    return PRIVATE.sub("[removed]", value)


def redacted_stream(events):
    """A word may come in several tokens, so each is held back until it is whole."""
    held = ""
    for event in events:
        held += event["token"]["text"]
        end = len(held) if event["details"] else LAST_WORD.search(held).start()
        text, held = redacted(held[:end]), held[end:]
        yield {
            "index": event["index"],
            "token": {"id": 0, "text": text, "logprob": 0, "special": False},
            "generated_text": event["details"] and redacted(event["generated_text"]),
            "details": event["details"],
        }
