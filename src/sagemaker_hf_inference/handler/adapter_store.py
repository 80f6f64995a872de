"""A worker's adapters: which names there are, which model each goes on, and which are in memory."""

import logging
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError, StartupError, is_out_of_memory
from sagemaker_hf_inference.core.messages import AdapterChanges, AdapterCheck, AdapterFacts, AdapterSource, AdapterTable
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.adapters.engine import AdaptedEngine
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.adapters.selection import using
from sagemaker_hf_inference.engines.base import first_line
from sagemaker_hf_inference.engines.substitutes import engines_within, on_original
from sagemaker_hf_inference.models import lora_files
from sagemaker_hf_inference.models.source import LocalModel, hub_id_in
from sagemaker_hf_inference.patches.engines import made
from sagemaker_hf_inference.tasks import weights

if TYPE_CHECKING:  # it imports torch
    from sagemaker_hf_inference.engines.adapters.fitting import Saved

logger = logging.getLogger(__name__)


class AdapterStore:
    def __init__(self, files: LocalModel, models: Sequence[Any], settings: Settings, *, may_load_later: bool) -> None:
        """Load each of the model's own adapters once. Raises StartupError for one that does not fit."""
        self.loads = 0  # from disk, since that was last reported
        self._files, self._settings, self._may_load_later = files, settings, may_load_later
        self._models = weakref.WeakSet(models)
        self._only_model = weakref.WeakSet(models if len(models) == 1 else ())
        self._headless = [one for one in models if weights.left_to_adapters(one)]
        self._kept: OrderedDict[AdapterSource, Lora] = OrderedDict()  # the least recently used first
        self._kept_bytes = 0
        self._alive: weakref.WeakValueDictionary[AdapterSource, Lora] = weakref.WeakValueDictionary()  # or in use
        self._for_later: weakref.WeakKeyDictionary[Lora, Saved] = weakref.WeakKeyDictionary()
        self._table, self._changes, self._newest = AdapterTable(), AdapterChanges(), 0
        self._lock = threading.RLock()  # scripts have threads of their own
        made.after_load = weakref.WeakMethod(self._admit)
        for source in files.adapters.values():
            self._keep(source, self._read(source))
        self.loads = 0

    @property
    def needs_adapter(self) -> bool:
        """Whether the base cannot answer by itself."""
        return bool(self._headless)

    def find(self, name: str, table: AdapterTable | None) -> AdapterSource | None:
        """The adapter that had this name when a request arrived."""
        if table and table != self._table:
            self._follow(table)
        return self._changes.get(name, self._files.adapters.get(name))

    def load(self, source: AdapterSource) -> Lora:
        with self._lock:
            if adapter := self._kept.get(source):
                self._kept.move_to_end(source)
                return adapter
            try:
                return self._keep(source, self._alive.get(source) or self._read(source))
            except StartupError as error:  # it did fit once, so its files or the base have changed
                raise InferenceError(str(error), max(error.status, 500)) from None

    def check(self, body: bytes) -> bytes:
        """Answer an `AdapterCheck`."""
        asked = msgspec.json.decode(body, type=AdapterCheck)
        try:
            adapter = self._alive.get(asked.source) or self._read(asked.source)
        except StartupError as error:
            raise InferenceError(str(error), error.status) from None
        if asked.preload and asked.source not in self._kept:
            with self._lock:
                self._keep(asked.source, adapter)
        return msgspec.json.encode(_facts_of(adapter))

    def _follow(self, table: AdapterTable) -> None:
        try:
            changes = msgspec.json.decode(Path(table.file).read_bytes(), type=AdapterChanges) if table.file else {}
        except OSError:  # only once nobody waits for the request, unless something has cleaned the folder
            raise InferenceError(
                "The list of adapters has gone from the temporary folder. Restart the server.", 500
            ) from None
        self._table, self._changes = table, changes
        if table.number > self._newest:
            self._newest = table.number
            with self._lock:
                for gone in [one for one in self._kept if self.find(one.name, None) != one]:
                    self._forget(gone)

    def _keep(self, source: AdapterSource, adapter: Lora) -> Lora:
        """One that leaves here stays in memory for as long as a request uses it."""
        self._kept[source] = self._alive[source] = adapter
        self._kept_bytes += adapter.bytes
        while self._kept_bytes > self._settings.adapter_cache_bytes:
            if (oldest := next((one for one in self._kept if not one.is_pinned), None)) is None:
                break
            self._forget(oldest)
        return adapter

    def _forget(self, source: AdapterSource) -> None:
        self._kept_bytes -= self._kept.pop(source).bytes

    @using(None)
    def _read(self, source: AdapterSource) -> Lora:
        with lora_files.refusing(source.name):
            if not (self._models or self._may_load_later):
                raise StartupError("adapters need a PyTorch model from transformers, and the server has loaded none")
            try:
                return self._read_and_fit(source)
            except (StartupError, InferenceError, OSError):
                raise
            except Exception as error:  # a stranger's file may fail in any way
                logger.warning("Reading the adapter %r failed", source.name, exc_info=True)
                raise StartupError(first_line(error), 507 if is_out_of_memory(error) else 400) from None

    def _read_and_fit(self, source: AdapterSource) -> Lora:
        import torch

        from sagemaker_hf_inference.engines.adapters.fitting import Saved

        self.loads += 1
        stamps = [file.stat().st_mtime_ns for name in lora_files.FILES if (file := Path(source.folder, name)).exists()]
        adapter = Lora(source.name, (source.folder, *stamps))
        with torch.inference_mode(False):
            saved = Saved.read(Path(source.folder), self._settings)
        bases = [one for one in self._models if self._is_base(one, saved)] or list(self._only_model)
        faults = [fault for model in bases if (fault := self._put_on(model, adapter, saved))]
        if faults and len(faults) == len(bases):
            raise faults[0]
        if not (bases or self._may_load_later):
            names = ", ".join(sorted(one.name_or_path for one in self._models))
            raise StartupError(f"the script has several models. Put one's name in base_model_name_or_path: {names}")
        if any(model not in adapter.labels for model in self._headless):
            raise StartupError("it is not for the script's model that has no head. Load that one with its weights")
        tensors = [one for change in adapter.changes.values() for one in change.tensors]
        if self._may_load_later:
            self._for_later[adapter] = saved
            tensors += saved.tensors.values()
        adapter.bytes = sum({one.data_ptr(): one.nbytes for one in tensors}.values())
        return adapter

    def _is_base(self, model: Any, saved: "Saved") -> bool:
        """Whether a model was loaded from the served folder, or by the name that the adapter has for its base."""
        if not (name := model.name_or_path):
            return False
        own, wanted = (Path(hub_id_in(one) or one).name for one in (name, saved.config.base_model_name_or_path))
        return own == wanted or os.path.realpath(name) == os.path.realpath(self._files.folder)

    @staticmethod
    def _put_on(model: Any, adapter: Lora, saved: "Saved") -> StartupError | None:
        import torch

        from sagemaker_hf_inference.engines.adapters.fitting import fit

        try:
            with torch.inference_mode(False):  # whose tensors a call with gradients could not use
                adapter.put_on(model, *fit(saved, model, weights.left_to_adapters(model)))
        except StartupError as fault:
            return fault
        return None

    @using(None)
    def _admit(self, model: Any) -> None:
        """Put the adapters that are in memory on a model that the script has just loaded."""
        with self._lock:
            self._models.add(model)
            for adapter, saved in list(self._for_later.items()):
                if self._is_base(model, saved) and (fault := self._put_on(model, adapter, saved)):
                    logger.warning("The adapter %r does not fit the %s: %s", adapter.name, type(model).__name__, fault)


@using(None)
def _facts_of(adapter: Lora) -> AdapterFacts:
    rank = max((len(one.down) for one in adapter.changes.values() if one.down is not None), default=0)
    if (model := next(iter(adapter.labels), None)) is None:
        return AdapterFacts(rank, None, adapter.bytes, "a model that the script has yet to load")
    engines = [one.inner for one in engines_within(model) if adapter.changes_in(one.model)]
    uses = [one.use_for(adapter) for one in engines if isinstance(one, AdaptedEngine)] or [on_original(model, None)]
    labels = adapter.labels[model].get("id2label") or model.config.id2label
    count = len(labels) if "Classification" in type(model).__name__ else None
    return AdapterFacts(rank, count, adapter.bytes, "; ".join(dict.fromkeys(map(str, uses))))
