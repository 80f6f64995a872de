"""The hooks of one request, or of one of its lines, in a thread of their own."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference.core.coroutines import Fiber, Future, Interrupted, suspending_with
from sagemaker_hf_inference.core.messages import Piece
from sagemaker_hf_inference.engines import sharing
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.batching import count_sub_batches
from sagemaker_hf_inference.handler.exchange import Exchange, Stream
from sagemaker_hf_inference.patches.engines.guarded import GuardedEngine
from sagemaker_hf_inference.patches.guards import caller

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.overlap.batcher import CallBatcher


def raise_if_interrupted() -> None:
    """Go on unwinding, whatever a script has made of the first `Interrupted`."""
    if getattr(sharing.this_thread.sharer, "is_interrupted", False):
        raise Interrupted


@dataclass(eq=False)
class ModelCall:
    engine: GuardedEngine
    rows: Sequence[Arrays]
    passes: float
    outputs: dict[int, Arrays] = field(default_factory=dict)  # by row; some are missing if their batch failed


class Run:
    def __init__(self, batcher: "CallBatcher", thread: Fiber, exchange: Exchange, work: Callable[[], Any]) -> None:
        self.thread, self.exchange = thread, exchange
        self.call: ModelCall | None = None  # that it is waiting at
        self.wait: Future | None = None  # or else for a generator
        self.result: Any = None
        self.is_interrupted = False
        self._batcher, self._work = batcher, work
        self._may_wait = True
        self._has_waited = False
        self._is_abandoned = False
        self._piece: Piece | Future | None = None
        thread.assign(lambda: batcher.thread_settings.run(self._main))

    # These are called in the worker's own thread.

    def abandon(self) -> None:
        """Unwind the hooks, or close their stream."""
        self.is_interrupted = bool(self.call or self.wait)
        self._is_abandoned = True
        self._batcher.resume(self)

    def relay(self) -> Generator[Piece | Future, None, None]:
        """The pieces of the stream that the hooks gave, made in their own thread. The first only arms the clean-up."""
        is_open = True
        try:
            yield b""
            while True:
                is_open = False
                self._batcher.resume(self)
                if (piece := self.wait or self._piece) is None:
                    return
                is_open = True
                yield piece
        finally:
            if is_open:
                self.abandon()

    # These are called in the run's thread.

    def wait_for(self, engine: GuardedEngine, rows: Sequence[Arrays]) -> list[Arrays] | None:
        """The rows' outputs from a shared batch, or None if the caller must run them itself."""
        raise_if_interrupted()
        if not (self._may_wait and self._batcher.may_wait()):
            return None
        tokens = sum(map(engine.tokens_in, rows))
        passes = count_sub_batches(len(rows), tokens, engine, self._batcher.settings.batch_tokens)
        self.call = call = ModelCall(engine, rows, passes)
        self.exchange.passes += max(passes, 1)
        self._give_way()
        return [call.outputs[index] for index in range(len(rows))] if len(call.outputs) == len(rows) else None

    def _wait_for_generator(self, wait: Future) -> bool:
        self._raise_if_interrupted()
        if not (self._may_wait and self._batcher.may_wait()):
            return False
        self.wait = wait
        self._give_way()
        return True

    def _give_way(self) -> None:
        context = self._batcher.context
        ours = context.request_processor, caller.current
        with self._batcher.around_wait():
            self.thread.suspend()
        context.request_processor, caller.current = ours
        self.call = self.wait = None
        self._has_waited = True
        self._raise_if_interrupted()

    def _raise_if_interrupted(self) -> None:
        if self.is_interrupted:
            raise Interrupted

    def model_has_changed(self) -> None:
        if self._has_waited:  # so the change may be another request's
            self._batcher.restart_alone(self)
        raise_if_interrupted()

    def _main(self) -> None:
        with suspending_with(self._wait_for_generator):
            sharing.this_thread.sharer = self
            try:
                self.result = self._result()
            finally:
                sharing.this_thread.sharer = None
            if isinstance(self.result, Stream):
                with suppress(Interrupted), closing(self.result.pieces) as pieces:
                    self._make_pieces(pieces)

    def _result(self) -> Any:
        """Do the work. If it is interrupted but still wanted, do it again without giving way."""
        try:
            return self._work()
        except Interrupted:
            if self._is_abandoned:
                return None
        self.is_interrupted = self._may_wait = self._has_waited = False
        return self._work()

    def _make_pieces(self, pieces: Generator[Piece | Future, None, None]) -> None:
        self.thread.suspend()
        while not self._is_abandoned:
            self._piece = next(pieces, None)
            if self._piece is None:
                return
            self.thread.suspend()
