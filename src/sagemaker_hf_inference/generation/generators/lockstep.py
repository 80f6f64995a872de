"""transformers' continuous batching, a step at a time, with tokens of our choice.

Its manager runs by itself in a thread, and has one way of sampling for all requests. We take the place of its logits
processors, which it tells of each batch and calls with the scores, and there hold the thread until the next step.
"""

import copy
import threading
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.engines.adapters import selection

PAGE_TOKENS = 32
_STEP_TOKENS = {"cpu": 256, "accelerator": 4096}
_POLL_SECONDS, _STOP_SECONDS = 0.05, 5


class Share(NamedTuple):
    """One request's part of a step."""

    name: str
    tokens: int  # that the model reads
    gets_token: bool  # unless its prompt goes on


class Steering(Protocol):
    def admit(self) -> None:
        """Add the requests that may join in this step."""

    def adapters_for(self, shares: list[Share]) -> selection.Selection:
        """Those with which the model reads a step's tokens."""

    def choose(self, names: list[str], scores: Any) -> list[int]:
        """The next token of each request, from its row of scores."""


class Lockstep:
    """A manager that only works during `step`, so that nothing else uses the model meanwhile."""

    def __init__(self, model: Any, cache_tokens: int, batch_size: int, *, shares_prefixes: bool) -> None:
        if runs_own_layers():  # a switch to flash attention would fetch a kernel from the Hub
            by_release = {"page_size": PAGE_TOKENS, "auto_switch_to_flash": False}
        else:
            by_release = {"block_size" if is_transformers_before(5, 18) else "page_size": PAGE_TOKENS}
            model = _with_paged_attention(model)
        config = transformers.ContinuousBatchingConfig(
            num_blocks=cache_tokens // PAGE_TOKENS + 1,
            max_batch_tokens=_STEP_TOKENS["cpu" if model.device.type == "cpu" else "accelerator"],
            max_requests_per_batch=batch_size,
            allow_block_sharing=shares_prefixes,
            use_async_batching=False,
            use_cuda_graph=False,  # a graph cannot hold our choice of tokens
            **by_release,
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        # It seeds torch, and makes tensors that its thread must be able to change.
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []), torch.inference_mode(False):
            self._manager = model.init_continuous_batching(generation_config=greedy, continuous_batching_config=config)
            self._manager.logit_processor = self._gate = _Gate()
            self._manager.warmup()
        self._names: set[str] = set()
        self.is_held = False  # after each step, unless that has failed
        starter = threading.Thread(target=self._manager.start, daemon=True)  # which its own thread then is too
        starter.start()
        starter.join()

    def add(self, name: str, prompt: list[int], max_new_tokens: int) -> None:
        """Only for `Steering.admit`, as an idle manager starts at once."""
        self._names.add(name)
        self._manager.add_request(prompt, name, max_new_tokens, eos_token_id=-1)

    def cancel(self, name: str) -> None:
        self._names.discard(name)
        self._manager.cancel_request(name)

    def step(self, steering: Steering) -> dict[str, str]:
        """Run the model once. Gives why the manager has ended requests, by their names."""
        self._gate.steering, ended = steering, dict[str, str]()
        try:
            steering.admit()
            self._release()
            while self._names and not self.is_held:
                is_running = self._manager.is_running()
                self.is_held = is_running and self._gate.has_stepped()
                ended |= self._ended()
                if self._names and not is_running:
                    raise RuntimeError("transformers' continuous batching has stopped.")
        finally:
            self._gate.steering = None
        return ended

    def close(self) -> None:
        for name in list(self._names):
            self.cancel(name)
        self._release()
        self._manager.stop(timeout=_STOP_SECONDS)  # a thread that still runs as Python exits aborts the process

    def _release(self) -> None:
        if self.is_held:
            self.is_held = False
            self._gate.turns.put(None)

    def _ended(self) -> Iterator[tuple[str, str]]:
        while output := self._manager.get_result(timeout=0):
            if output.request_id in self._names:
                self._names.remove(output.request_id)
                yield output.request_id, output.error or "transformers ended a sequence early."


class _Gate(ContinuousBatchingLogitsProcessorList):
    """What the manager's thread calls, before and after each forward pass."""

    def __init__(self) -> None:
        super().__init__(transformers.LogitsProcessorList())
        self.do_processing = True
        self.steering: Steering | None = None  # only during a step, as the thread would keep it alive
        self.turns: SimpleQueue[None] = SimpleQueue()
        self._steps: SimpleQueue[None] = SimpleQueue()
        self._names: list[str] = []  # that get a token. Their rows of scores come before those of unfinished prompts

    def has_stepped(self) -> bool:
        try:
            self._steps.get(timeout=_POLL_SECONDS)
        except Empty:
            return False
        return True

    def prepare_tensor_args(self, requests_in_batch: list[Any], arg_storage: Any) -> Any:
        assert self.steering
        shares = [Share(one.state.request_id, one.query_length, one.has_new_token) for one in requests_in_batch]
        self._names = [share.name for share in shares if share.gets_token]
        selection.chosen.set(self.steering.adapters_for(shares))
        return arg_storage

    def __call__(self, input_ids: Any, scores: Any, logits_processor_args: Any) -> Any:
        """Scores that leave the manager no other choice than ours."""
        assert self.steering
        selection.chosen.set(selection.BASE)  # so that the adapters may leave memory
        tokens = self.steering.choose(self._names, scores[: len(self._names)]) if self._names else []
        scores = torch.zeros_like(scores)
        scores[range(len(tokens)), tokens] = 1
        self._steps.put(None)
        self.turns.get()
        return scores


def runs_own_layers() -> bool:
    """Whether the manager can take a model as it is. Earlier ones need another attention, on which `generate` fails."""
    return not is_transformers_before(5, 19)


def _with_paged_attention(model: Any) -> Any:
    """A twin with the same weights."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    twin.set_attn_implementation(f"paged|{model.config._attn_implementation}")
    return twin
