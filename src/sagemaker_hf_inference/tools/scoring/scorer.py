"""`Scorer`: a model's hooks and engines as a function on batches of rows."""

import json
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference.codecs.columns import free_names
from sagemaker_hf_inference.codecs.tables import Row, input_key, request_in
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import FIELDS, Settings
from sagemaker_hf_inference.tools.scoring import frames
from sagemaker_hf_inference.tools.scoring.requests import RowRequests, adapter_key
from sagemaker_hf_inference.tools.scoring.returns import JSON, Returns, arrow_type

if TYPE_CHECKING:
    from sagemaker_hf_inference.tools.scoring.in_process import InProcess

Location = str | os.PathLike[str]

_ROWS_AT_ONCE = 1024
_MAX_KEPT = 4  # models in a process
_OF_A_MACHINE = ("cache", "neuron_cores", "neuron_cores_each")  # settings that do not travel with a Scorer

_kept: "dict[str, InProcess]" = {}  # by what they were made from, the last used last
_turn = threading.RLock()  # a script has the whole process while it runs: its working directory, and its modules


class Scorer:
    """Adds predictions and an `error` column to a batch of rows, with the answers that an endpoint would give.

    It holds only its arguments, so it is cheap to pickle. Each process loads the model at its first call.
    """

    def __init__(
        self,
        model: Location,
        code: Location | None = None,
        column: str | None = None,
        *,
        returns: Any = None,
        adapter_column: str | None = None,
        with_columns: bool = True,
        env: Mapping[str, object] | None = None,
        **flags: object,
    ) -> None:
        """`flags` are settings, such as precision="int8" or parameters={"truncation": True}.

        `returns` is the form of an answer, such as {"label": str, "score": float}. `env` has variables for the script.
        """
        self._model = _absolute(model)
        self._returns = None if returns is None else Returns(returns)
        self._adapter_column, self._with_columns = adapter_column, with_columns
        self._flags = {name: _as_text(value) for name, value in flags.items()} | {"code": code and _absolute(code)}
        self._variables = {name: str(value) for name, value in (env or {}).items()}
        travel = (one for name, one in FIELDS.items() if one.repr and name not in _OF_A_MACHINE)
        names = {name for one in travel for name in one.metadata["variables"]} - {"OMP_NUM_THREADS"}
        if size := self._flags.pop("batch_size", None):  # so that it is seen to be chosen, even if it is the default
            self._variables["SAGEMAKER_HF_BATCH_SIZE"] = str(size)
        self._inherited = {name: os.environ[name] for name in sorted(names & os.environ.keys())}
        self._column = column or self._settings().csv_column  # which checks them
        self._id = uuid.uuid4()  # datasets finds a map's cached result by its pickle, though the files may have changed
        self._loaded: InProcess | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}

    def __call__(self, batch: Any) -> Any:
        """The batch with the new columns, as the same type. For an iterator of batches, as Spark gives, an iterator."""
        if isinstance(batch, Iterator):
            return map(self, batch)
        if frames.is_a(batch, "datasets", "Dataset"):
            return self._on_dataset(batch)
        batch = getattr(batch, "pa_table", batch) if isinstance(batch, Mapping) else batch  # from datasets' map
        from sagemaker_hf_inference.tools.scoring.in_process import share_of_cluster

        names = frames.names_in(batch)
        with _turn:
            returns = self._columns()
            cells = [returns.cells_of(returns.fitted(outcome)) for outcome in self._outcomes(batch, names)]
        columns = [(kind, [row.get(name) for row in cells]) for name, kind in returns.kinds.items()]
        added = dict(zip(free_names(returns.kinds, names), columns, strict=True))
        return frames.with_columns(batch, added, as_arrow=bool((share := share_of_cluster()) and share.is_rays))

    def schema(self, schema: Any) -> Any:
        """The schema of the output for that of the input: Arrow's, or Spark's. It fetches the model, but loads none."""
        if frames.is_a(schema, "pyspark.sql.types", "StructType"):
            from pyspark.sql.pandas.types import from_arrow_type

            for name, kind in self._added_to(schema.names).items():
                schema = type(schema)(list(schema.fields)).add(name, from_arrow_type(kind))
            return schema
        import pyarrow

        schema = pyarrow.schema(getattr(schema, "base_schema", schema))  # Ray wraps Arrow's
        return pyarrow.schema([*schema, *self._added_to(schema.names).items()], schema.metadata)

    def close(self) -> None:
        """Let go of this process's copy of the model. A later call loads it again."""
        with _turn:
            _kept.pop(self._key, None)
            self._loaded = None

    def _added_to(self, names: list[str]) -> dict[str, Any]:
        with _turn:
            kinds = self._columns().kinds
        return dict(zip(free_names(kinds, names), map(arrow_type, kinds.values()), strict=True))

    def _on_dataset(self, dataset: Any) -> Any:
        import datasets
        import pyarrow

        added = datasets.Features.from_arrow_schema(pyarrow.schema(self._added_to(dataset.column_names)))
        features = datasets.Features({**dataset.features, **added})
        scored = dataset.with_format("arrow").map(self, batched=True, features=features, load_from_cache_file=False)
        return scored.with_format(dataset.format["type"], **dataset.format["format_kwargs"])

    def _outcomes(self, batch: Any, names: list[Any]) -> Iterator[Any]:
        titles, loaded = {str(name): str(name) for name in names}, self._in_process()
        if (key := input_key(titles, self._column)) and key not in titles:
            raise StartupError(f"The batch has no column {key!r}. Give `column` one of: {', '.join(titles)}.")
        adapters = adapter_key(self._adapter_column, titles, "The batch", "`adapter_column`")
        description = loaded.load().description
        requests = RowRequests(titles, loaded.files, description, adapters, with_columns=self._with_columns)
        if key and not requests.columns:
            names = [name for name in names if str(name) in (key, adapters, "parameters")]
        records = frames.records_in(batch, names)
        for start in range(0, len(records), _ROWS_AT_ONCE):
            rows = (Row(record, request_in(record, key)) for record in records[start : start + _ROWS_AT_ONCE])
            yield from loaded.outcomes(list(map(requests, rows)))

    def _columns(self) -> Returns:
        if self._returns is None:
            loaded = self._in_process()
            self._returns = Returns.of_task(loaded.files, loaded.settings) or Returns(JSON)
        return self._returns

    def _in_process(self) -> "InProcess":
        from sagemaker_hf_inference.tools.scoring.in_process import InProcess

        if self._loaded is None or self._loaded.process != os.getpid():  # an engine's threads do not survive a fork
            kept = _kept.pop(self._key, None)
            self._loaded = (
                kept if kept and not kept.is_outdated else InProcess(self._model, self._settings(), self._variables)
            )
            _kept[self._key] = self._loaded
            for key in list(_kept)[:-_MAX_KEPT]:
                del _kept[key]
        return self._loaded

    @property
    def _key(self) -> str:
        return repr((os.getpid(), self._model, self._flags, self._variables, self._inherited))

    def _settings(self) -> Settings:
        # Ray and Spark set OMP_NUM_THREADS, or pass on the driver's. What they have given a task counts before it.
        own = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        settings = Settings.read(own | self._inherited | self._variables, **self._flags)
        return replace(settings, batch_job=False).with_absolute_paths()


def _absolute(place: Location) -> str:
    """A Hub id or a URI stays as it is."""
    path = os.path.expanduser(place)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(place)


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict) else ",".join(value) if isinstance(value, list) else value
