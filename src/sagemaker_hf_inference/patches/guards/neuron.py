"""Have optimum-neuron's `generate` report its tokens, and refuse the options that it would pass over in silence."""

from dataclasses import replace
from typing import Any

from sagemaker_hf_inference.core.coroutines import READY, block_on
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Token
from sagemaker_hf_inference.engines.base import TOKENS
from sagemaker_hf_inference.engines.lookups import check_ids
from sagemaker_hf_inference.generation.generate import Listener, listener, setting
from sagemaker_hf_inference.generation.generators.base import token_from
from sagemaker_hf_inference.generation.generators.stepwise import option_of
from sagemaker_hf_inference.generation.limits import compiled_context
from sagemaker_hf_inference.patches.registry import wraps

_MIXIN = "optimum.neuron.models.inference.backend.modules.generation.generation_utils:NxDGenerationMixin"
_FOLLOWED_ON_CHIP = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper")
_UNUSED = ("streamer", "synced_gpus", "past_key_values", "use_cache", "cache_position")  # it would log each, each time


@wraps(f"{_MIXIN}.generate", guard=True, releases=">=0.3")
def check_generate(generate: Any, model: Any, /, input_ids: Any, *arguments: Any, **keywords: Any) -> Any:
    """Refuses prompts and options that a model on Inferentia cannot take, and reports its tokens to streams."""
    asked = listener.get()
    streamer = keywords.get("streamer")
    _check(model, input_ids, keywords, asked)
    keywords = _Reporter(asked, streamer).joined_to(keywords, sees_scores=not samples_on_device(model))
    if asked and asked.output:
        asked.output.start(input_ids[0].tolist())
    with setting(listener, asked and replace(asked, output=None)):
        output = generate(model, input_ids, *arguments, **keywords)
    if streamer is not None:
        streamer.end()
    return output


@wraps(f"{_MIXIN}._sample", guard=True, releases=">=0.3")
def check_sampling(sample: Any, model: Any, /, input_ids: Any, **keywords: Any) -> Any:
    """Refuses the sampling options that the chip would ignore."""
    _fit_top_k(model, keywords["generation_config"])
    names = [type(one).__name__ for one in keywords["logits_processor"]]
    if samples_on_device(model) and (ignored := [name for name in names if name not in _FOLLOWED_ON_CHIP]):
        raise _ignored_by_chip(", ".join(ignored))
    return sample(model, input_ids, **{name: value for name, value in keywords.items() if name not in _UNUSED})


def samples_on_device(model: Any) -> bool:
    """Whether a model samples on the device, and so gives tokens and no scores."""
    return bool(getattr(getattr(model, "neuron_config", None), "on_device_sampling", False))


class _Reporter:
    """A stopping criterion that stops nothing, as that is all that the loop calls with each new token."""

    def __init__(self, asked: Listener | None, streamer: Any) -> None:
        self._output, self._logprobs = (asked.output, asked.request.logprobs) if asked else (None, None)
        self._streamer = streamer
        self._scores: Any = None

    def joined_to(self, keywords: dict[str, Any], *, sees_scores: bool) -> dict[str, Any]:
        from transformers import LogitsProcessorList, StoppingCriteriaList

        added = {"stopping_criteria": StoppingCriteriaList([*(keywords.get("stopping_criteria") or ()), self])}
        if sees_scores and self._output:
            added["logits_processor"] = LogitsProcessorList([self._see, *(keywords.get("logits_processor") or ())])
        return keywords | added

    def __call__(self, ids: Any, scores: Any, **_: Any) -> bool:
        if self._streamer is not None:
            self._streamer.put(ids[:, -1])
        if self._output:
            block_on(READY)  # before the token, as a stream must not wait between its last one and its end
            token, seen = int(ids[0, -1]), self._scores
            self._output.add(Token(token) if seen is None else token_from(seen, token, self._logprobs))
        return False

    def _see(self, ids: Any, scores: Any) -> Any:
        self._scores = scores[0].clone()
        return scores


def _check(model: Any, ids: Any, keywords: dict[str, Any], asked: Listener | None) -> None:
    compiled_context(model).check(ids.shape[1])
    check_ids({TOKENS: ids.numpy()}, {TOKENS: model.vocab_size})
    if (option_of(model, keywords, "num_beams") or 1) > 1:
        raise InferenceError('A model on Inferentia has no beam search. Leave out "num_beams".')
    if len(ids) * (option_of(model, keywords, "num_return_sequences") or 1) > (rows := model.neuron_config.batch_size):
        raise InferenceError(f'The model was compiled for {rows} sequences at once. Lower "num_return_sequences".')
    if option_of(model, keywords, "prompt_lookup_num_tokens"):
        raise InferenceError('A model on Inferentia does not take "prompt_lookup_num_tokens". Leave it out.')
    if asked and samples_on_device(model):
        if asked.request.logprobs:
            raise _ignored_by_chip('"top_n_tokens"')
        if asked.request.sampling.seed is not None and option_of(model, keywords, "do_sample"):
            raise _ignored_by_chip('"seed"')


def _fit_top_k(model: Any, config: Any) -> None:
    """Set a "top_k" that optimum-neuron takes. Its loop fails without one, so the largest stands for no limit."""
    most = model.neuron_config.max_topk if samples_on_device(model) else model.vocab_size - 1
    if config.do_sample and samples_on_device(model) and (config.top_k or 0) > most:
        raise InferenceError(f'The model draws from at most {most} tokens. Lower "top_k".')
    config.top_k = min(most, config.top_k if (config.top_k or 0) > 0 else most) if config.do_sample else 1


def _ignored_by_chip(what: str) -> InferenceError:
    return InferenceError(
        f'The chip draws this model\'s tokens, and follows "temperature", "top_k" and "top_p" but not {what}. '
        'Leave out "seed", grammars, penalties, least lengths and whatever else needs the scores.'
    )
