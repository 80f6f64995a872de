"""What stands in the place of a torch model's `forward`. A call that the engine cannot honour runs on the original."""

import functools
import importlib
import inspect
import logging
import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.utils import ModelOutput

from sagemaker_hf_inference.engines import sharing
from sagemaker_hf_inference.engines.backends.torch import TorchEngine
from sagemaker_hf_inference.engines.base import TOKENS, Arrays
from sagemaker_hf_inference.engines.errors import first_line
from sagemaker_hf_inference.engines.patching.calls import CallReader, unpadded_lengths
from sagemaker_hf_inference.engines.patching.gradients import with_gradients
from sagemaker_hf_inference.engines.patching.guarded import GuardedEngine
from sagemaker_hf_inference.engines.patching.padding import UnpaddedTensor

logger = logging.getLogger(__name__)

_MIN_PADDING = 0.125  # the share of a batch from which leaving it out pays for tracking it


class EngineForward:
    def __init__(self, model: Any, engine: GuardedEngine, *, keeps_gradients: bool) -> None:
        functools.update_wrapper(self, model.forward, updated=())
        self.__signature__ = inspect.signature(model.forward)  # pipelines read it at every call
        self.engine, self.original = engine, model.forward
        self._reader = CallReader(model, engine.signature)
        self._is_on_torch = isinstance(engine.inner, TorchEngine)
        self._weights = list(model.parameters()) if keeps_gradients or self._is_on_torch else []
        self._script_reads_padding = False
        module, _, name = (engine.signature.output_class or "transformers.utils:ModelOutput").partition(":")
        self._output_class = getattr(importlib.import_module(module), name, None)

    def __reduce__(self) -> Any:
        """Copy and pickle as the plain `forward`, since this one would run on the first model's weights."""
        return operator.itemgetter(0), ([self.original],)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or (self._is_on_torch and not sharing.this_thread.sharer):
            return self.original(*arguments, **keywords)
        if not self.engine.is_current():
            sharing.report_change()
            return self.original(*arguments, **keywords)
        call = self._reader.read(arguments, keywords) if self._gives_all_outputs else None
        if call and (outputs := self._on_engine(*call)) is not None:
            return outputs
        outputs = self.original(*arguments, **keywords)
        if self.engine.watch:
            self.engine.watch.accept_own_changes()
        return outputs

    @property
    def _gives_all_outputs(self) -> bool:
        return self.engine.signature.is_complete and self._output_class is not None

    def _on_engine(self, batch: Arrays, by_name: bool) -> Any:
        """The model's outputs, or None if they are the original's to give."""
        weights = [weight for weight in self._weights if weight.requires_grad] if torch.is_grad_enabled() else []
        try:
            tensors = self._run(batch, may_defer=not weights)
        except Exception as error:  # the original has the error that the script expects, or else the answer
            logger.debug("The engine failed, so the call runs on the original: %s", first_line(error))
            return None
        if tensors is None:
            return None
        if weights:
            tensors = with_gradients(tensors, functools.partial(self._on_original, batch), weights)
        assert self._output_class
        outputs = self._output_class(tensors) if self._output_class is ModelOutput else self._output_class(**tensors)
        return outputs if by_name else tuple(outputs.values())

    def _run(self, batch: Arrays, *, may_defer: bool) -> dict[str, Any] | None:
        """The outputs, with padding skipped or deferred where it can be. None if the engine would get that wrong."""
        engine, signature = self.engine, self.engine.signature
        if signature.batching == "none":
            return self._as_tensors(engine.run_unchecked(engine.inner.run, batch))
        lengths = unpadded_lengths(batch, signature)
        if lengths is not None and signature.per_token:
            if may_defer and not self._script_reads_padding and self._pays_to_defer(batch, lengths):
                return self._deferring_padding(batch, lengths)
            lengths = None
        if signature.per_token and not signature.computes_padding and not batch.get("attention_mask", np.ones(1)).all():
            return None
        return self._as_tensors(self._run_rows(batch, lengths))

    def _pays_to_defer(self, batch: Arrays, lengths: NDArray[Any]) -> bool:
        if self.engine.signature.computes_padding:
            return bool(lengths.sum() <= (1 - _MIN_PADDING) * batch[TOKENS].size)
        return bool(lengths.sum() == batch["attention_mask"].sum())  # the other way is the original

    def _run_rows(self, batch: Arrays, lengths: NDArray[Any] | None) -> Arrays:
        """Run each row up to its length, and leave zeros beyond."""
        signature = self.engine.signature
        count = len(next(iter(batch.values())))
        ends = [None] * count if lengths is None else lengths.tolist()
        rows = [{name: values[index, :end] for name, values in batch.items()} for index, end in enumerate(ends)]
        results = sharing.run_rows(self.engine, rows)
        outputs = {}
        for name, first in results[0].items():
            if lengths is None or name not in signature.per_token:
                outputs[name] = np.stack([result[name] for result in results])
                continue
            outputs[name] = np.zeros((*batch[TOKENS].shape, *first.shape[1:]), first.dtype)
            for index, result in enumerate(results):
                outputs[name][index, : ends[index]] = result[name]
        return outputs

    def _deferring_padding(self, batch: Arrays, lengths: NDArray[Any]) -> dict[str, Any]:
        tensors = self._as_tensors(self._run_rows(batch, lengths))
        is_padding = torch.from_numpy(np.arange(batch[TOKENS].shape[1]) >= lengths[:, None]).to(self._reader.device)
        padded = functools.cache(functools.partial(self._run_padded, batch))

        def output(name: str) -> Any:
            return padded()[name]

        for name in self.engine.signature.per_token:
            tensors[name] = UnpaddedTensor(tensors[name], is_padding, functools.partial(output, name))
        return tensors

    def _run_padded(self, batch: Arrays) -> Any:
        """The outputs at padded positions too, from the weights as they were at the call."""
        self._script_reads_padding = True
        engine = self.engine
        if engine.signature.computes_padding and not self._is_on_torch:
            return self._as_tensors(engine.run_unchecked(engine.inner.run, batch))
        if not engine.is_current():
            raise RuntimeError("The model changed between a call and the use of its padding. Send the request again.")
        with torch.no_grad():
            return self._on_original(batch)

    def _on_original(self, batch: Arrays) -> Any:
        parameters = self.__signature__.parameters
        keywords = {"return_dict": True} if "return_dict" in parameters or "kwargs" in parameters else {}
        return self.original(**self._as_tensors(batch), **keywords)

    def _as_tensors(self, arrays: Arrays) -> dict[str, Any]:
        device, dtype = self._reader.device, self._reader.dtype
        return {
            name: torch.from_numpy(values).to(device, dtype if values.dtype.kind == "f" else None)
            for name, values in arrays.items()
        }
