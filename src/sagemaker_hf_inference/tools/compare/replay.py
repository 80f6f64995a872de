"""Send each record again, and weigh its new answer against the captured one, or against another target's."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.messages import message_in
from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.tools.answers import Difference, is_now, unstamped
from sagemaker_hf_inference.tools.bench import measure_target
from sagemaker_hf_inference.tools.compare.meaning import Meaning, Verdict
from sagemaker_hf_inference.tools.compare.records import Record
from sagemaker_hf_inference.tools.compare.tally import Outcome, Tally
from sagemaker_hf_inference.tools.targets import Reply, Target

RETRY_SECONDS = (0.5, 2, 8)

_CHUNK_RECORDS, _CHUNK_BYTES = 256, 32 * MIB
_BUSY = (0, 429, 503)
_REPEATS = 3  # a short sampled text, or a duration, may come out the same by chance
_MAX_LEFT_OUT = 100
_EXACTLY = Meaning(tolerance=0, min_cosine=1)
_LABELS = {"label", "class", "token", "category"}  # the id of one is the answer
_GENERATED = {"generated_text", "summary_text", "translation_text", "content", "reasoning", "arguments", "text"}


class Replay:
    def __init__(self, new: Target, old: Target | None, meaning: Meaning, clients: int, accept: str | None) -> None:
        """With no `old`, the answers to match are those that were captured."""
        self._new, self._old, self._meaning, self._clients, self._accept = new, old, meaning, clients, accept
        self.tally = Tally(new.name, old.name if old else None, meaning)

    async def run(self, records: Iterable[Record], on_progress: Callable[[], None]) -> Tally:
        tally = self.tally
        for chunk in _in_chunks(filter(self._is_usable, records)):
            # One after the other, as two models on this machine would slow each other.
            before = (
                await self._ask(self._old, chunk) if self._old else [Reply(200, one.answer or b"", 0) for one in chunk]
            )
            after = await self._ask(self._new, chunk)
            for record, old, new in zip(chunk, before, after, strict=True):
                for name, reply in ((tally.old, old), (tally.new, new)):
                    if not reply.status:
                        tally.stopped = f"{name} did not answer {record.name}: {message_in(reply.body)}"
                        return tally
                await self._weigh(record, old, new)
            on_progress()
        on_progress()
        return tally

    def _is_usable(self, record: Record) -> bool:
        if record.fault:
            self.tally.add(Outcome.UNREADABLE, record, record.fault)
        elif record.answer is None and not self._old:
            self.tally.add(Outcome.UNANSWERED, record, "add --against to compare these too")
        else:
            return True
        return False

    def _headers(self, record: Record) -> Mapping[str, str]:
        return record.headers | {"accept": self._accept or record.headers.get("accept", media_types.JSON)}

    async def _ask(self, target: Target, chunk: list[Record]) -> list[Reply]:
        requests = [(record.body, self._headers(record)) for record in chunk]
        replies = (await measure_target(target, requests, self._clients)).replies
        for pause in RETRY_SECONDS:
            if not (busy := [index for index, reply in enumerate(replies) if reply.status in _BUSY]):
                break
            await asyncio.sleep(pause)
            for index in busy:
                replies[index] = await target.send(*requests[index])
                if not replies[index].status:
                    break
        return replies

    async def _weigh(self, record: Record, old: Reply, new: Reply) -> None:
        tally = self.tally
        if min(old.status, new.status) >= 400:
            tally.add(Outcome.REFUSED, record, message_in(new.body))
            return
        if old.status != new.status:
            tally.add_compared(record, Verdict([Difference(("status",), old.status, new.status)]), old.body, new.body)
            return
        tally.new_seconds.add(new.seconds)
        if self._old:
            tally.old_seconds.add(old.seconds)
        verdict, varying = self._compare(self._meaning, record, old, new), set[str]()
        differences = [one for one in verdict.differences if not self._is_left_out(one)]
        is_sampled = bool(differences) and (old.has_sampled or new.has_sampled or _asks_to_sample(record.body))
        if not is_sampled and any(_incidental_kind(one) or _is_generated(one) for one in differences):
            varying = await self._varying(record, old, new, {one.place for one in differences})
            for one in differences:
                if one.place in varying and (kind := _incidental_kind(one)) and len(tally.left_out) < _MAX_LEFT_OUT:
                    tally.left_out.setdefault(one.place, kind)
            differences = [one for one in differences if not self._is_left_out(one)]
            is_sampled = any(one.place in varying and _is_generated(one) for one in differences)
        if is_sampled:
            tally.add(Outcome.SAMPLED, record)
            return
        if len(differences) < len(verdict.differences):  # what is left out must not count as a gap between scores
            names = {str(one.path[-1]) for one in verdict.differences if one.place in tally.left_out}
            without = replace(self._meaning, ignored={*self._meaning.ignored, *names})
            verdict.gap = self._compare(without, record, old, new).gap
        verdict.differences = differences
        note = "; it also varies between two requests" if any(one.place in varying for one in differences) else ""
        tally.add_compared(record, verdict, old.body, new.body, note)

    def _compare(self, meaning: Meaning, record: Record, one: Reply, other: Reply) -> Verdict:
        is_csv = media_types.MediaType.parse(self._headers(record)["accept"]).kind == media_types.CSV
        return meaning.compare(one.body, other.body, is_csv=is_csv)

    def _is_left_out(self, difference: Difference) -> bool:
        if len(self.tally.left_out) < _MAX_LEFT_OUT and _is_clock(difference):
            self.tally.left_out.setdefault(difference.place, "a timestamp")
        return difference.place in self.tally.left_out and bool(_is_clock(difference) or _incidental_kind(difference))

    async def _varying(self, record: Record, old: Reply, new: Reply, places: set[str]) -> set[str]:
        """The places at which one target's own answers to the record differ, as far as a few more requests show."""
        found: set[str] = set()
        for target, first in [(self._new, new), (self._old, old)] * _REPEATS:
            if target and not places <= found:
                again = await target.send(record.body, self._headers(record))
                verdict = self._compare(_EXACTLY, record, first, again) if again.status == 200 else Verdict()
                found |= {one.place for one in verdict.differences}
        return found


def _in_chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = list[Record](), 0
    for record in records:
        chunk.append(record)
        size += len(record.body) + len(record.answer or b"")
        if len(chunk) == _CHUNK_RECORDS or size > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _asks_to_sample(body: bytes) -> bool:
    with suppress(ValueError, AttributeError, RecursionError):
        return json.loads(body).get("parameters", {}).get("do_sample") is True
    return False


def _is_generated(difference: Difference) -> bool:
    """Whether it is in a text that a language model wrote, or in a picture or a sound as the whole answer."""
    if not (isinstance(difference.one, str) and isinstance(difference.other, str)):
        return False
    names = [step for step in difference.path[1:] if isinstance(step, str)]
    return names[-1] in _GENERATED if names else "\0" in difference.other


def _is_clock(difference: Difference) -> bool:
    """Whether the new value is the time, which would not vary between two requests in one second."""
    one, other = difference.one, difference.other
    if not (isinstance(one, str) and isinstance(other, str)):
        return type(one) in (int, float) and one > 1e9 and is_now(other)
    today = (time.strftime("%Y-%m-%d"), f"{datetime.now(timezone.utc):%Y-%m-%d}")
    return other.startswith(today) and unstamped(one) == unstamped(other)


def _incidental_kind(difference: Difference) -> str | None:
    """What a value is, if it is no part of the answer, given that it varies from one request to the next."""
    one, other = difference.one, difference.other
    if isinstance(one, str) and isinstance(other, str) and unstamped(one) == unstamped(other):
        return "a timestamp or an id in it"
    if difference.is_of_durations:
        return "a duration"
    is_plain = isinstance(one, str | int) and type(one) is type(other)
    return (
        "an id"
        if is_plain and difference.words[-1:] in (["id"], ["pid"]) and not _LABELS & {*difference.words}
        else None
    )
