"""The context that hooks can ask for: Multi Model Server's interface, on both servers."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from sagemaker_hf_inference.engines.adapters import selection

logger = logging.getLogger(__name__)

# The requests of an async hook, which runs beside the worker's own step.
processors_of_task: ContextVar["list[RequestProcessor] | None"] = ContextVar("processors_of_task")


class Headers(dict[str, str]):
    """Headers whose names match in any case. It is a dict since scripts pass it to json.dumps."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        super().__init__({name.lower(): value for name, value in (headers or {}).items()})

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def __setitem__(self, name: str, value: str) -> None:
        super().__setitem__(name.lower(), value)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


class RequestProcessor:
    """One request's headers, and what hooks have said about its response."""

    def __init__(self, request_id: str, headers: Mapping[str, str]) -> None:
        self.request_id = request_id
        self._request_headers = Headers(headers)
        self._response_headers = Headers()
        self._status = 200
        self._phrase: str | None = None

    def get_request_properties(self) -> Headers:
        return self._request_headers

    def get_request_property(self, key: str) -> str | None:
        return self._request_headers.get(key)

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        if not isinstance(code, int) or not 200 <= code <= 599:
            raise RuntimeError(f"A response's status must be a number from 200 to 599, not {code!r}.")
        self._status, self._phrase = int(code), reason_phrase

    def get_response_status_code(self) -> int:
        return self._status

    def get_response_status_phrase(self) -> str | None:
        return self._phrase

    def add_response_property(self, key: str, value: object) -> None:
        self._response_headers[str(key)] = str(value)

    def get_response_headers(self) -> Headers:
        return self._response_headers

    def get_response_header(self, key: str) -> str | None:
        return self._response_headers.get(key)


class LoggedMetrics:
    """Stands in for MMS's metrics store where there is no MMS: each value becomes a log line."""

    def add_metric(self, name: str, value: Any, idx: Any = None, unit: Any = None, dimensions: Any = None) -> None:
        logger.info("Metric %s: %s %s", name, value, " ".join(map(str, [unit or "", *(dimensions or [])])))

    def add_counter(self, name: str, value: Any, idx: Any = None, dimensions: Any = None) -> None:
        self.add_metric(name, value, idx, "count", dimensions)

    def add_time(self, name: str, value: Any, idx: Any = None, unit: str = "ms", dimensions: Any = None) -> None:
        self.add_metric(name, value, idx, unit, dimensions)

    def add_size(self, name: str, value: Any, idx: Any = None, unit: str = "MB", dimensions: Any = None) -> None:
        self.add_metric(name, value, idx, unit, dimensions)

    def add_percent(self, name: str, value: Any, idx: Any = None, dimensions: Any = None) -> None:
        self.add_metric(name, value, idx, "percent", dimensions)

    def add_error(self, name: str, value: Any, dimensions: Any = None) -> None:
        self.add_metric(name, value, None, None, dimensions)


class Context:
    """What hooks know of the request. There is one for the worker's life, as `load_fn` may keep it."""

    def __init__(self, model_name: str, system_properties: dict[str, Any], manifest: Any = None) -> None:
        self.model_name = model_name
        self.system_properties = system_properties
        self.manifest = manifest
        self.model_yaml_config: dict[str, Any] = {}  # TorchServe's
        self.metrics: Any = LoggedMetrics()
        self._processors: list[RequestProcessor] | None = None

    @property
    def request_processor(self) -> Any:
        """A list while a request is handled."""
        return processors_of_task.get(self._processors)

    @request_processor.setter
    def request_processor(self, processors: list[RequestProcessor] | None) -> None:
        self._processors = processors

    @property
    def adapter(self) -> str | None:
        """The name of the request's adapter, or None for the base model."""
        (current := selection.current()).note_use()  # a script that asks may answer for it in its own way
        return current.source.name if current.source else None

    @property
    def request_ids(self) -> dict[int, str] | None:
        if self.request_processor is None:
            return None
        return {index: processor.request_id for index, processor in enumerate(self.request_processor)}

    def get_request_id(self, idx: int = 0) -> str | None:
        return (self.request_ids or {}).get(idx)

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self.request_processor[idx].get_request_property(key)

    def get_all_request_header(self, idx: int) -> Headers:
        return self.request_processor[idx].get_request_properties()

    def set_response_header(self, idx: int, key: str, value: object) -> None:
        self.request_processor[idx].add_response_property(key, value)

    def get_response_headers(self, idx: int) -> Headers:
        return self.request_processor[idx].get_response_headers()

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> str | None:
        return self.get_response_headers(idx).get("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if self.request_processor is not None:
            self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for processor in self.request_processor or []:
            processor.report_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        processor = self.request_processor[idx]
        return processor.get_response_status_code(), processor.get_response_status_phrase()
