"""From a request to the arguments of `generate`, by the pipeline's own preprocessing, and back to its answer."""

import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import GenerateOptions, GenerationRequest, Message, as_list, set_fields
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.detokenizer import StopCriterion
from sagemaker_hf_inference.generation.generators.stepwise import option_of
from sagemaker_hf_inference.generation.grammar import Grammars
from sagemaker_hf_inference.generation.history import forms_of
from sagemaker_hf_inference.generation.limits import check_token_ids
from sagemaker_hf_inference.generation.processors import Penalties

# TGI's, whose one allowed value changes nothing, and the pipeline's own for lists.
_WITHOUT_EFFECT = ("watermark", "best_of", "adapter_id", "decoder_input_details", "batch_size", "num_workers")
_SPECULATIVE = ("prompt_lookup_num_tokens", "use_mtp")  # they change no answer, and take several tokens in one step
_MAX_CHARACTERS_PER_TOKEN = 100


class Prompt:
    """One request for a stock pipeline. The pipeline does all but generate, so its defaults and parameters hold."""

    def __init__(
        self, pipeline: Any, request: GenerationRequest, chat: ChatFormat, grammars: Callable[[], Grammars]
    ) -> None:
        self._pipeline, self._request, self._tokenizer, self._chat = pipeline, request, pipeline.tokenizer, chat
        self._inputs = self._preprocessed(_pipeline_options(request, pipeline, chat))
        if "prompt_text" in self._inputs:  # an answer repeats what the caller gave, and not what the model read
            self._inputs["prompt_text"] = self._wrapped(request.prompt)
        self.kwargs: dict[str, Any] = {}
        try:
            self._forward(self._capture)
        except _Captured:
            is_continued, ids = not pipeline.model.config.is_encoder_decoder, self.kwargs.get("input_ids")
            self._context = ids[0].tolist() if is_continued and ids is not None else []
            self._start = len(self._context) if is_continued else 1  # of the new tokens
            self.eos_ids = self._set_end_tokens()
            self._add_processors(grammars)

    def _preprocessed(self, options: dict[str, Any]) -> dict[str, Any]:
        request = self._request
        if isinstance(text := request.prompt, str):
            return self._preprocess(
                _last_tokens(text, request.truncate, self._tokenizer) if request.truncate else text, options
            )
        from jinja2 import TemplateError

        refusals = []
        for messages, tools in forms_of(text, request, self._chat):
            # A pipeline would go on with an answer that is last only since a result has moved up to its call.
            is_closed = messages[-1]["role"] == "assistant" and request.begun_answer is None
            closed = {"continue_final_message": False} if is_closed else {}
            try:
                return self._preprocess(messages, _with_tools(options, tools) | closed)
            except (TemplateError, TypeError) as error:  # the second, as when it adds a text to an object
                refusals.append(error)
        raise refusals[0]

    def _preprocess(self, prompt: str | list[Message], options: dict[str, Any]) -> dict[str, Any]:
        pipeline = self._pipeline
        before, forward, after = pipeline._sanitize_parameters(**options)
        self._forward_options, self._decoding = pipeline._forward_params | forward, pipeline._postprocess_params | after
        return dict(pipeline.preprocess(self._wrapped(prompt), **pipeline._preprocess_params | before))

    def _set_end_tokens(self) -> list[int]:
        """The model's own, and the template's end of a turn unless the caller has named others."""
        request, model = self._request, self._pipeline.model
        usual = as_list(option_of(model, self.kwargs, "eos_token_id"))
        turn_ends = self._chat.turn_end_ids if request.is_chat and request.sampling.eos_token_id is None else []
        ids = list(dict.fromkeys([*([] if request.ignore_eos else usual + turn_ends), *(request.stop_token_ids or ())]))
        if ids != usual:
            self.kwargs["eos_token_id"] = ids or None
        return ids

    def answer(self, output: Any, text: Callable[[], str]) -> list[dict[str, Any]]:
        """What the pipeline would return for the output of `generate`. `text` gives the new text of its one row."""
        pipeline, given = self._pipeline, self._inputs.get("prompt_text")
        form = getattr(self._decoding.get("return_type"), "name", "FULL_TEXT")
        if form == "TENSORS" or not hasattr(output, "shape") or len(output) != 1 or self._decodes_otherwise(output):
            output = output if form == "TENSORS" else self._without_end_words(output)
            return self._decoder().postprocess(self._forward(lambda **kwargs: output), **self._decoding)
        if given is None or form == "NEW_TEXT":
            return [{f"{getattr(pipeline, 'return_name', 'generated')}_text": text()}]
        if isinstance(given, str):
            return [{"generated_text": given + text()}]
        *earlier, last = given.messages
        goes_on = self._decoding.get("continue_final_message")
        if goes_on or (goes_on is None and last["role"] == "assistant"):
            return [{"generated_text": [*earlier, {"role": last["role"], "content": last["content"] + text()}]}]
        return [{"generated_text": [*earlier, last, {"role": "assistant", "content": text()}]}]

    def split(self, output: Any) -> tuple[list[int], list[int]]:
        """The one row of an output, split where the new tokens begin."""
        row = output[0].tolist()
        return row[: self._start], row[self._start :]

    def _without_end_words(self, output: Any) -> Any:
        """A special token in place of each ordinary one that only ends a text, as the pipeline would write those."""
        request, special, options = self._request, self._chat.special_tokens, self._decoding
        ends = {*(request.stop_token_ids or ()), *(self._chat.turn_end_ids if request.is_chat else ())}
        keeps_tokens = options.get("return_tensors") or options.get("skip_special_tokens") is False
        is_parsed = request.is_chat and self._chat.response_template
        if keeps_tokens or is_parsed or not (special and hasattr(output, "shape")):
            return output
        for end in ends.intersection(self.eos_ids) - special.keys():
            output = output.clone()
            new = output[:, self._start :]
            new[new == end] = min(special)
        return output

    def _decodes_otherwise(self, output: Any) -> bool:
        """Whether the answer is wanted in a form that no stream has: cleaned up, parsed, or as its tokens."""
        tokenizer, options = self._tokenizer, self._decoding
        if self._request.is_turn:  # whose text is parsed afterwards
            return False
        has_prompt = "prompt_text" in self._inputs
        if not has_prompt and int(output[0, 0]) not in tokenizer.all_special_ids:  # a start token that is a word
            return True
        cleans_unasked = has_prompt and (is_transformers_before(5) or tokenizer.clean_up_tokenization_spaces)
        cleans = options.get("clean_up_tokenization_spaces", cleans_unasked)
        keeps_tokens = options.get("return_tensors") or options.get("skip_special_tokens") is False
        return bool(cleans is not False or keeps_tokens or getattr(tokenizer, "response_template", None))

    def _decoder(self) -> Any:
        """The pipeline, or a copy that cleans up spaces when asked to, which transformers 5 otherwise skips for BPE."""
        if not self._decoding.get("clean_up_tokenization_spaces"):
            return self._pipeline
        pipeline = copy.copy(self._pipeline)
        pipeline.tokenizer = copy.copy(pipeline.tokenizer)
        pipeline.tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = True
        return pipeline

    def _wrapped(self, prompt: str | list[Message]) -> Any:
        return prompt if isinstance(prompt, str) else sys.modules[type(self._pipeline).__module__].Chat(prompt)

    def _forward(self, generate: Callable[..., Any]) -> Any:
        """Run the pipeline's forward step on a copy of it, whose model has this `generate`."""
        pipeline = copy.copy(self._pipeline)
        pipeline.model = _ModelStandIn(pipeline.model, generate)
        return pipeline.forward(dict(self._inputs), **self._forward_options)

    def _capture(self, **kwargs: Any) -> None:
        self.kwargs = kwargs
        raise _Captured

    def _add_processors(self, grammars: Callable[[], Grammars]) -> None:
        from transformers import LogitsProcessorList, StoppingCriteriaList

        request, chat, kwargs, added = self._request, self._chat, self.kwargs, list[Any]()
        sampling = request.sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            added.append(Penalties(sampling.presence_penalty or 0, sampling.frequency_penalty or 0))
        if sampling.grammar:
            thinking = chat.thinking_after(self._context, request.begun_answer) if request.is_turn else None
            added.append(grammars().constraint(sampling.grammar, thinking, eos_ids=self.eos_ids))
        if added:
            kwargs["logits_processor"] = LogitsProcessorList([*(kwargs.get("logits_processor") or ()), *added])
        criterion = StopCriterion(request, chat, self._context, self._start)
        if criterion.stops:
            kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), criterion])


class _Captured(Exception):
    """Stops a pipeline where it would generate."""


class _ModelStandIn:
    def __init__(self, model: Any, generate: Callable[..., Any]) -> None:
        self._model, self.generate = model, generate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def follows_one_sequence(request: GenerationRequest) -> bool:
    return request.stream or request.logprobs is not None or bool(request.sampling.grammar)


def without_empty_options(options: dict[str, Any]) -> dict[str, Any]:
    """The parameters less two values that mean "none", and on which pipelines fail."""
    kept = {name: value for name, value in options.items() if (name, value) != ("stop_sequence", [])}
    return kept | ({"min_length": 0} if kept.get("min_length", 0) is None else {})


def protocol_defaults(request: GenerationRequest, pipeline: Any) -> dict[str, Any]:
    """Those of a protocol's defaults for which neither the request, the script nor the model has a value."""
    if not request.defaults:
        return {}
    own = _own_options(pipeline) | set_fields(request.sampling)
    defaults = {name: value for name, value in set_fields(request.defaults).items() if own.get(name) is None}
    return defaults if (own | defaults).get("do_sample") and request.sampling.temperature != 0 else {}


def _own_options(pipeline: Any) -> dict[str, Any]:
    """What the model's generation_config.json and the script have set, without the defaults of transformers."""
    options = pipeline.model.generation_config.to_diff_dict()
    if is_transformers_before(5):  # which mixes them, and cannot tell "top_k": 50 from no value
        folder = pipeline.model.config.name_or_path  # which a model on Neuron lacks itself
        saved = Path(folder, "generation_config.json")
        options = (json.loads(saved.read_bytes()) if folder and saved.is_file() else {}) | options
        usual = vars(getattr(pipeline, "_default_generation_config", None) or type(pipeline.model.generation_config)())
        mixed = vars(getattr(pipeline, "generation_config", pipeline.model.generation_config))
        options |= {name: value for name, value in mixed.items() if value != usual.get(name)}
    nested = pipeline._forward_params.get("generate_kwargs") or {}
    return options | getattr(pipeline, "_generate_kwargs", {}) | pipeline._forward_params | nested


def _with_tools(options: dict[str, Any], tools: list[dict[str, Any]] | None) -> dict[str, Any]:
    if tools and is_transformers_before(5):  # whose pipeline would hand them to `generate`
        return _with_template_variables(options, {"tools": tools})
    return options | ({"tools": tools} if tools else {})


def _with_template_variables(options: dict[str, Any], variables: dict[str, Any]) -> dict[str, Any]:
    return options | {"tokenizer_encode_kwargs": (options.get("tokenizer_encode_kwargs") or {}) | variables}


def _ids_of(words: list[str], tokenizer: Any) -> list[list[int]]:
    """Most tokenizers have other tokens for a word at the start of a text than after a space."""
    spellings = [spelling for word in words for spelling in (word.lstrip(" ") or word, f" {word.lstrip(' ')}")]
    encoded = tokenizer(spellings, add_special_tokens=False)["input_ids"]
    if not all(encoded) or tokenizer.unk_token_id in {one for ids in encoded for one in ids} - {tokenizer.eos_token_id}:
        raise InferenceError('One of the "bad_words" is nothing that this model can write. Leave it out.')
    return list(map(list, dict.fromkeys(map(tuple, encoded))))


def _pipeline_options(request: GenerationRequest, pipeline: Any, chat: ChatFormat) -> dict[str, Any]:
    options = {name: value for name, value in request.pipeline_options.items() if name not in _WITHOUT_EFFECT}
    options = protocol_defaults(request, pipeline) | options
    sampling = request.sampling.as_dict()
    options |= {name: sampling[name] for name in GenerateOptions.__struct_fields__ if name in sampling}
    if is_transformers_before(5) and any(0 in ids for ids, _ in sampling.get("sequence_bias", ())):
        options["sequence_bias"] = {tuple(ids): bias for ids, bias in sampling["sequence_bias"]}  # no list may have 0
    if request.bad_words:
        earlier = options.get("bad_words_ids") or _own_options(pipeline).get("bad_words_ids") or []
        options["bad_words_ids"] = earlier + _ids_of(request.bad_words, pipeline.tokenizer)
    check_token_ids(request.own_options(), pipeline.model.config, ["stop_token_ids"])
    if isinstance(request.prompt, str) and (request.chat_template_kwargs or request.tool_prompt):
        raise InferenceError('"chat_template_kwargs" and "tool_prompt" go with messages. Leave them out.')
    if variables := chat.variables(request.chat_template_kwargs or {}):
        options = _with_template_variables(options, variables)
    if request.tool_prompt and not request.tools:
        raise InferenceError('"tool_prompt" introduces the "tools". Send some, or leave it out.')
    stops_at_words = set(request.stop_token_ids or ()) - chat.special_tokens.keys()
    if request.sampling.grammar and (request.ignore_eos or stops_at_words):
        raise InferenceError(
            'A schema or a grammar says where its text ends. Leave out "ignore_eos", '
            'and all "stop_token_ids" but those of special tokens.'
        )
    if request.sampling.temperature == 0:
        options |= {"do_sample": False, "temperature": 1.0}
    if request.sampling.grammar:
        options["clean_up_tokenization_spaces"] = False
    if follows_one_sequence(request):
        options |= {"num_beams": 1} | {name: None for name in _SPECULATIVE if name in options}
    return without_empty_options(options)


def _last_tokens(text: str, count: int, tokenizer: Any) -> str:
    """The end of a text that has so many tokens, with those that the tokenizer adds."""
    text = text[-count * _MAX_CHARACTERS_PER_TOKEN :]
    count = max(count - tokenizer.num_special_tokens_to_add(), 1)
    encoded = tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=tokenizer.is_fast)
    if len(encoded["input_ids"]) <= count:
        return text
    if tokenizer.is_fast:
        return text[encoded["offset_mapping"][-count - 1][1] :] or text[-1:]
    return tokenizer.decode(encoded["input_ids"][-count:])
