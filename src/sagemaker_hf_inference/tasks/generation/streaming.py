"""Turn `generate`, which calls back, into tokens that are pulled."""

import queue
import threading
from collections.abc import Callable, Generator
from typing import Any

from sagemaker_hf_inference.messages import Finish, FinishReason, Token

_CONTEXT_TOKENS = 4  # tokenizers drop a leading space unless they see what came before


class _Streamer:
    """What `generate` reports to. It runs in a thread, and stops at the next token once `is_unwanted` is set."""

    def __init__(self) -> None:
        self.reports: queue.SimpleQueue[tuple[int, float] | BaseException | None] = queue.SimpleQueue()
        self.is_unwanted = threading.Event()
        self.prompt: list[int] | None = None
        self._scores: Any = None

    def see_scores(self, ids: Any, scores: Any) -> Any:
        self._scores = scores
        return scores

    def put(self, ids: Any) -> None:
        if self.is_unwanted.is_set():
            raise GeneratorExit
        if self.prompt is None:
            self.prompt = ids.reshape(-1).tolist()
            return
        for token in ids.reshape(-1).tolist():
            self.reports.put((token, float(self._scores[0].log_softmax(-1)[token])))

    def end(self) -> None:
        pass

    def run(self, generate: Callable[[dict[str, Any]], Any]) -> None:
        from transformers import LogitsProcessorList

        try:
            generate({"streamer": self, "logits_processor": LogitsProcessorList([self.see_scores]), "num_beams": 1})
            self.reports.put(None)
        except BaseException as error:
            self.reports.put(error)

    def next_token(self) -> tuple[int, float] | None:
        if isinstance(report := self.reports.get(), BaseException):
            raise report
        return report


def stream_tokens(
    pipeline: Any, generate: Callable[[dict[str, Any]], Any], options: dict[str, Any]
) -> Generator[Token, None, None]:
    streamer, special = _Streamer(), set(pipeline.tokenizer.all_special_ids)
    thread = threading.Thread(target=streamer.run, args=[generate], daemon=True)
    thread.start()
    try:
        current, index, text = streamer.next_token(), 0, ""
        prompt = streamer.prompt or []
        detokenizer = _Detokenizer(pipeline.tokenizer, prompt[-_CONTEXT_TOKENS:])
        while current:
            # The last token carries the whole text, so each waits to see whether another follows.
            (token, logprob), current, index = current, streamer.next_token(), index + 1
            piece = detokenizer.add(token, is_last=current is None)
            text += piece
            finish = None if current else Finish(_finish_reason(pipeline, token, text, options), text, len(prompt))
            yield Token(index, token, piece, logprob, token in special, finish)
    finally:
        streamer.is_unwanted.set()
        thread.join()


class _Detokenizer:
    """The text that each token adds. A character may take several tokens, and is held back until it is whole."""

    def __init__(self, tokenizer: Any, context: list[int]) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._pending: list[int] = []

    def add(self, token: int, *, is_last: bool) -> str:
        self._pending.append(token)
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self._context, self._context + self._pending)
        )
        if (after.endswith("\ufffd") or len(after) <= len(before)) and not is_last:
            return ""
        self._context, self._pending = self._pending, []
        return after[len(before) :]


def _finish_reason(pipeline: Any, token: int, text: str, options: dict[str, Any]) -> FinishReason:
    ends = options.get("eos_token_id", pipeline.model.generation_config.eos_token_id)
    if token in (ends if isinstance(ends, list) else [ends]):
        return "eos_token"
    stops = options.get("stop_strings") or []
    return "stop_sequence" if any(stop in text for stop in ([stops] if isinstance(stops, str) else stops)) else "length"
