"""What stands in the place of a torch model's `forward`.

A call runs on the engine only if all of this holds, and else on the original:

- The model is as it was when the engine was made, and has no hooks (`engines/watch.py`).
- torch is in no mode but `no_grad` or `inference_mode` (also `watch.py`).
- The arguments are the usual inputs, as plain tensors, and the engine has every output that they ask for (`calls.py`).
- Gradients are off; or the engine has the model's own precision, and its outputs can be given their place in
  autograd's graph (`gradients.py`).
"""

import functools
import importlib
import inspect
import logging
import operator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.utils import ModelOutput

from sagemaker_hf_inference.engines import watch
from sagemaker_hf_inference.engines.backends.eager import TorchEngine, evaluating
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, first_line
from sagemaker_hf_inference.engines.substitutes import WatchedEngine, report_change, this_thread
from sagemaker_hf_inference.patches.engines.calls import CallReader, unpadded_lengths
from sagemaker_hf_inference.patches.engines.gradients import OutputGraph
from sagemaker_hf_inference.patches.engines.padding import UnpaddedTensor

logger = logging.getLogger(__name__)

_MIN_PADDING = 0.125  # the share of a batch from which leaving it out pays for tracking it
_GRADIENTS_ARE_ON = (
    "%s is called with gradients on, which its engine (%s) cannot give exactly, so such calls run on torch, unbatched. "
    "If the script takes no gradient, call the model under torch.no_grad()"
)


class _UnsuitableError(Exception):
    """A call is the original's to answer. The message says why."""


class EngineForward:
    def __init__(self, model: Any, engine: WatchedEngine, *, in_script: bool) -> None:
        functools.update_wrapper(self, model.forward, updated=())
        self.__signature__ = inspect.signature(model.forward)  # pipelines read it at every call
        self.engine, self.original = engine, model.forward
        self._reader = CallReader(model, engine.signature, in_script=in_script)
        self._is_on_torch = isinstance(engine.inner, TorchEngine)
        self._is_rounded = engine.precision != engine.on_original(None).precision
        self._weights = list(model.parameters())
        self._graphs: dict[tuple[bool, ...], OutputGraph | None] = {}  # by which weights want gradients
        self._script_reads_padding = self._script_takes_gradients = False
        module, _, name = (engine.signature.output_class or "transformers.utils:ModelOutput").partition(":")
        self._output_class = getattr(importlib.import_module(module), name, None)

    def __reduce__(self) -> Any:
        """Copy and pickle as the plain `forward`, since this one would run on the first model's weights."""
        return operator.itemgetter(0), ([self.original],)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.original(*arguments, **keywords)
        if self._is_on_torch and not this_thread.sharer:
            self.engine.note_use()
            return self.original(*arguments, **keywords)
        if not self.engine.is_current():
            report_change()
            return self.original(*arguments, **keywords)
        try:
            return self._on_engine(arguments, keywords)
        except _UnsuitableError as reason:
            self.engine.note_original(str(reason))
        outputs = self.original(*arguments, **keywords)
        self._accept_own_changes()
        return outputs

    def _accept_own_changes(self) -> None:
        if self.engine.watch:
            self.engine.watch.accept_own_changes()

    def _on_engine(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not watch.in_plain_mode():
            raise _UnsuitableError(watch.IN_A_MODE)
        output_class = self._output_class if self.engine.signature.is_complete else None
        if output_class is None or not (call := self._reader.read(arguments, keywords)):
            raise _UnsuitableError("the call has more than the usual inputs and outputs")
        batch, by_name = call
        graph = self._graph_for(batch)
        try:
            tensors = self._run(batch, may_defer=graph is None)
        except Exception as error:  # the original has the error that the script expects, or else the answer
            logger.debug("The engine failed, so the call runs on the original: %s", first_line(error))
            raise _UnsuitableError(f"{self.engine.name} failed") from None
        if tensors is None:
            raise _UnsuitableError(f"{self.engine.name} does not compute this model's padding")
        if graph:
            tensors = graph.attach(tensors, functools.partial(self._for_backward, batch))
        outputs = output_class(tensors) if output_class is ModelOutput else output_class(**tensors)
        return outputs if by_name else tuple(outputs.values())

    def _graph_for(self, batch: Arrays) -> OutputGraph | None:
        """What autograd would record of a call, if anything. That is learnt once, from a row on the original."""
        if not torch.is_grad_enabled() or not any(wanted := tuple(one.requires_grad for one in self._weights)):
            return None
        if self._script_takes_gradients:
            raise _UnsuitableError("the script takes gradients")
        if wanted not in self._graphs:
            self._graphs[wanted] = None if self._is_rounded else self._learn_graph(batch)
            if self._graphs[wanted] is None:
                logger.warning(_GRADIENTS_ARE_ON, type(self.engine.model).__name__, self.engine)
        if (graph := self._graphs[wanted]) is None:
            raise _UnsuitableError("the call is not under torch.no_grad()")
        return graph

    def _learn_graph(self, batch: Arrays) -> OutputGraph | None:
        try:
            outputs = self._on_original({name: values[:1] for name, values in batch.items()})
        except Exception:  # which is this call's own, and says nothing of the next
            raise _UnsuitableError("the model refuses the call") from None
        finally:
            self._accept_own_changes()
        with suppress(Exception):  # its `pooler` may take anything
            return OutputGraph.of(self.engine.model, {name: outputs[name] for name in self.engine.signature.outputs})
        return None

    def _for_backward(self, batch: Arrays) -> Any:
        self._script_takes_gradients = True  # so later calls need not run twice
        with evaluating(self.engine.model):  # as it was at the call
            self._require_unchanged("its backward pass")
            outputs = self._on_original(batch)
            self._accept_own_changes()
        return outputs

    def _require_unchanged(self, use: str) -> None:
        if not self.engine.is_current():
            raise RuntimeError(f"The model changed between a call and {use}. Send the request again.")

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
        if count == 1 and lengths is None:
            (result,) = self.engine.run_shared([{name: values[0] for name, values in batch.items()}])
            return {name: np.array(values[np.newaxis]) for name, values in result.items()}
        ends = [None] * count if lengths is None else lengths.tolist()
        rows = [{name: values[index, :end] for name, values in batch.items()} for index, end in enumerate(ends)]
        results = self.engine.run_shared(rows)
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
        self._require_unchanged("the use of its padding")
        with torch.no_grad():
            return self._on_original(batch)

    def _on_original(self, batch: Arrays) -> Any:
        parameters = self.__signature__.parameters
        keywords = {"return_dict": True} if "return_dict" in parameters or "kwargs" in parameters else {}
        return self.original(**self._as_tensors(batch), **keywords)

    def _as_tensors(self, arrays: Arrays) -> dict[str, Any]:
        device, dtype = self._reader.device, self._reader.dtype
        tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
        if device.type == "cpu" and all(one.dtype is dtype or not one.is_floating_point() for one in tensors.values()):
            return tensors
        return {name: one.to(device, dtype if one.is_floating_point() else None) for name, one in tensors.items()}
