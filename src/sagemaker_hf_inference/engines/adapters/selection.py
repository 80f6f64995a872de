"""Which adapter a call of a model uses. A request's steps set it, and layers, engines and generators read it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import _GeneratorContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core.coroutines import Result
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import AdapterSource
from sagemaker_hf_inference.engines.adapters.lora import Lora


@dataclass(eq=False)
class Selection:
    """A request's adapter, or with none the base."""

    source: AdapterSource | None = None
    load: Callable[[], Lora | None] = lambda: None
    members: "Sequence[Selection]" = ()  # if it stands for several requests' with the same adapter
    is_used: bool = False  # whether the adapter has had its effect on any call
    is_closed: bool = False  # as its request has ended

    @classmethod
    def of(cls, adapter: Lora | None) -> "Selection":
        return cls(load=lambda: adapter) if adapter else BASE

    @classmethod
    def of_all(cls, members: "Sequence[Selection]") -> "Selection":
        return members[0] if len(members) == 1 else cls(members[0].source, members[0].load, members)

    def note_use(self) -> None:
        for one in (self, *self.members):
            one.is_used = True

    def adapter_on(self, model: Any) -> Lora | None:
        """The adapter if it changes this model, for one who is going to apply it."""
        if (adapter := self.load()) and adapter.changes_in(model):
            self.note_use()
            return adapter
        return None

    def run(self, layer: Any, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """A layer's output. `call` gives the base's."""
        if not ((adapter := self.load()) and (change := adapter.changes.get(layer))):
            return call(*arguments, **keywords)
        self.note_use()
        return change.run(layer, call, *(arguments or [keywords.pop(next(iter(keywords)))]), **keywords)

    def close(self) -> None:
        self.is_closed, self.load = True, lambda: None
        under_way.discard(self)


BASE = Selection()
chosen: ContextVar[Selection | None] = ContextVar("adapter", default=None)
under_way: set[Selection] = set()  # of the requests that have begun, in a worker that takes adapters


def current() -> Selection:
    """That of this context. A thread or a task that belongs to no request gets the one that all requests have."""
    if (own := chosen.get()) and not all(one.is_closed for one in own.members or [own]):
        return own
    if not (others := list(under_way)):
        return BASE
    if any(one.source != others[0].source for one in others):
        raise InferenceError(
            "The script uses its model in a thread or a task that belongs to no request, while requests for several "
            "adapters are under way. Use it in a hook, or in a thread that the hook starts.",
            500,
        )
    return Selection.of_all(others)


@contextmanager
def selecting(selection: Selection | None) -> Iterator[None]:
    token = chosen.set(selection)
    try:
        yield
    finally:
        chosen.reset(token)


def with_selection(selection: Selection | None, work: Callable[..., Result], /, *arguments: Any) -> Result:
    """Call `work`. With None, what was selected stays."""
    if selection is None:
        return work(*arguments)
    with selecting(selection):
        return work(*arguments)


def using(adapter: Lora | None) -> _GeneratorContextManager[None]:
    """A context, or a decorator, in which models have this adapter or none, whichever request is under way."""
    return selecting(Selection.of(adapter))
