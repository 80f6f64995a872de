"""Which adapter a request has asked for. It is followed or refused, and never passed over."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import is_json_lines, read_json
from sagemaker_hf_inference.codecs.query import CUSTOM_ATTRIBUTES, read_attributes, read_query
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import ADAPTER_FIELD, ADAPTER_HEADER, ALIAS_HEADER, AdapterSource
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.adapters.selection import Selection, under_way
from sagemaker_hf_inference.handler.adapter_store import AdapterStore
from sagemaker_hf_inference.handler.hooks import Hooks
from sagemaker_hf_inference.handler.request import Record, RequestState
from sagemaker_hf_inference.tasks import caller


class AdapterChooser:
    def __init__(self, store: AdapterStore | None, hooks: Hooks, settings: Settings, model_name: str) -> None:
        """There is no `store` if the worker takes no adapters. A script that names a way to choose then keeps it."""
        self._store, self._settings, self._model_name = store, settings, model_name
        self._hook_reads_body = bool(hooks.preprocess or hooks.transform)
        self._has_script = bool(caller.operator and caller.operator.code)
        self._reads_header, self._reads_field = (
            bool(store) or not (caller.operator and caller.operator.script_names(word))
            for word in ("adapter-identifier", ADAPTER_FIELD)
        )

    def open(self, state: RequestState) -> None:
        """Find what all of a request has chosen, before any hook sees it."""
        request = state.request
        names = [request.headers.get(ADAPTER_HEADER, "").strip()] if self._reads_header else []
        if self._reads_field and ADAPTER_FIELD in request.query + request.headers.get(CUSTOM_ATTRIBUTES, ""):
            for fields in (read_query(request.query, _is_text), read_attributes(request.headers, _is_text)):
                names += without_choice(fields)[1]
        if self._reads_field and self._hook_reads_body and ADAPTER_FIELD.encode() in request.body:
            names += self._take_from_body(state)
        state.adapter_name = _the_one(names)
        if state.adapter_name or self._hook_reads_body:
            state.selection = self._select(state, state.adapter_name)

    def read(self, record: Record) -> None:
        """Take the choice out of a record's value. A line of JSON Lines may have its own."""
        state, names = record.state, list[str]()
        if self._reads_field:
            record.value, names = without_choice(record.value)
        record.selection = self._select(state, _the_one([state.adapter_name or "", *names]))
        if not state.decoded.is_lines:
            if state.selection and state.selection is not record.selection:  # a preprocess_fn has chosen
                under_way.discard(state.selection)
            state.selection = record.selection
        self.require_answerable(record.selection)

    def require_answerable(self, selection: Selection | None) -> None:
        if self._store and self._store.needs_adapter and not (selection and selection.source):
            raise InferenceError(
                f'The base model has no trained head, so only its adapters answer. Name one in "{ADAPTER_FIELD}" in '
                '"parameters". GET /adapters lists them.'
            )

    def require_used(self, state: RequestState, selection: Selection | None, result: Any) -> None:
        """Refuse an answer that a script has made without the adapter. What an iterator will do cannot be told."""
        is_unused = self._has_script and selection and selection.source and not selection.is_used
        if is_unused and not isinstance(result, Iterator) and state.processor.get_response_status_code() < 400:
            raise InferenceError(
                "The script answered without calling the model that the adapter is for. If it means to, as from a "
                "cache for each adapter, have it read context.adapter.",
                500,
            )

    def groups(self, records: Sequence[Record], *, may_mix: bool) -> list[list[Record]]:
        """The records that may be predicted together: those of one adapter, or of as many as fit in memory."""
        by_source: dict[AdapterSource | None, list[Record]] = defaultdict(list)
        for record in records:
            by_source[record.selection.source if record.selection else None].append(record)
        groups: list[list[Record]] = []
        size = 0
        for source, own in by_source.items():
            size += (own_size := source.size if source else 0)
            if not (groups and may_mix and size <= self._settings.adapter_cache_bytes):
                groups, size = [*groups, []], own_size
            groups[-1] += own
        return groups

    def _select(self, state: RequestState, name: str | None) -> Selection | None:
        """An adapter stays in memory until its request ends, unless a line chose it: lines may name more than fit."""
        store, name = self._store, name or self._settings.default_adapter
        if not (store or name) or state.is_dropped:
            return None
        if name in state.selections:
            return state.selections[name]
        selection = Selection()
        if name:
            if not (store and (source := store.find(name, state.request.adapters))):
                shown = state.request.headers.get(ALIAS_HEADER) or name
                raise InferenceError(
                    f"There is no adapter {shown[:200]!r}. GET /adapters lists them. For the base model, "
                    f'name none, or on OpenAI\'s routes set "model" to {self._model_name!r}.',
                    404,
                )
            adapter = store.load(source)
            selection = Selection(source, partial(store.load, source) if state.decoded.is_lines else lambda: adapter)
            state.usage.adapters.append(name)
        under_way.add(selection)
        state.selections[name] = selection
        return selection

    def _take_from_body(self, state: RequestState) -> list[str]:
        """For a hook that reads the body itself, and may pass all its parameters on to a pipeline."""
        kind, charset = state.content_type.kind, state.content_type.parameter("charset")
        if kind not in (media_types.JSON, media_types.JSON_LINES):
            return []
        try:
            text = decode_text(state.request.body, charset)
            value = None if is_json_lines(text, self._settings) else read_json(text, self._settings)
        except InferenceError:  # which is for the hook to say
            return []
        if value is None and f'"{ADAPTER_FIELD}"' in text:
            raise InferenceError(
                f'The script reads all lines at once, so they cannot each have an "{ADAPTER_FIELD}". '
                "Send a request for each adapter, and name it in X-Amzn-SageMaker-Adapter-Identifier."
            )
        rest, names = without_choice(value)
        if rest is not value:
            state.request.body = json.dumps(rest).encode(charset or "utf-8")
        return names


def without_choice(value: Any) -> tuple[Any, list[str]]:
    """A request's value less its choice of an adapter, in "parameters" or beside them; and the names in that."""
    if not isinstance(value, dict):
        return value, []
    parameters = dict.get(value, "parameters")  # past a subclass that takes a look-up for the script's
    is_inside = isinstance(parameters, dict) and ADAPTER_FIELD in parameters
    if not (is_inside or dict.__contains__(value, ADAPTER_FIELD)):
        return value, []
    value = copy.copy(value)
    given = [dict.pop(value, ADAPTER_FIELD, None)]
    if is_inside:
        value["parameters"] = dict(value["parameters"])
        given.append(value["parameters"].pop(ADAPTER_FIELD))
    if not all(type(one) in (str, int) or one is None for one in given):
        raise InferenceError(f'"{ADAPTER_FIELD}" must be the name of one adapter, or null for the base model.')
    return value, [str(one) for one in given if one is not None]


def _the_one(names: Sequence[str]) -> str | None:
    if len(distinct := list(dict.fromkeys(filter(None, names)))) > 1:
        raise InferenceError(
            f"The request names two adapters, {distinct[0][:200]!r} and {distinct[1][:200]!r}. Name one."
        )
    return distinct[0] if distinct else None


def _is_text(name: str, value: Any) -> bool:
    return isinstance(value, str)
