"""From a request to the arguments of `generate`, by the pipeline's own preprocessing, and back to its answer."""

import copy
import json
import sys
from collections.abc import Callable
from typing import Any

from sagemaker_hf_inference.core.generation import GenerateOptions, GenerationRequest, Message, as_list
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.generation.generators.stepwise import option_of
from sagemaker_hf_inference.generation.grammar import Grammars
from sagemaker_hf_inference.generation.limits import shape_of
from sagemaker_hf_inference.generation.output import StopCriterion
from sagemaker_hf_inference.generation.processors import Penalties

# TGI's, whose one allowed value changes nothing, and the pipeline's own for lists.
_WITHOUT_EFFECT = ("watermark", "best_of", "adapter_id", "decoder_input_details", "batch_size", "num_workers")
_SPECULATIVE = ("prompt_lookup_num_tokens", "use_mtp")  # they change no answer, and take several tokens in one step
_MAX_CHARACTERS_PER_TOKEN = 100
_INSTRUCTIONS = (
    "You can use these tools:\n{tools}\n"
    "To use one, answer with only this: "
    '<tool_call>{{"name": the name of the tool, "arguments": an object with its arguments}}</tool_call>'
)


class Prompt:
    """One request for a stock pipeline. The pipeline does all but generate, so its defaults and parameters hold."""

    def __init__(self, pipeline: Any, request: GenerationRequest, grammars: Callable[[], Grammars]) -> None:
        self._pipeline, self._request, self._tokenizer = pipeline, request, pipeline.tokenizer
        prompt, options = request.prompt, _pipeline_options(request)
        if isinstance(prompt, list) and "tools" not in str(self._tokenizer.chat_template):
            prompt = _with_tools_as_text(prompt, options.pop("tools", None))
        elif isinstance(prompt, str) and request.truncate:
            prompt = _last_tokens(prompt, request.truncate, self._tokenizer)
        before, forward, after = pipeline._sanitize_parameters(**options)
        self._forward_options, self._decoding = pipeline._forward_params | forward, pipeline._postprocess_params | after
        self._inputs = dict(pipeline.preprocess(self._wrapped(prompt), **pipeline._preprocess_params | before))
        if "prompt_text" in self._inputs:  # an answer repeats what the caller gave, and not what the model read
            self._inputs["prompt_text"] = self._wrapped(request.prompt)
        self.kwargs: dict[str, Any] = {}
        try:
            self._forward(self._capture)
        except _Captured:
            is_continued = not pipeline.model.config.is_encoder_decoder
            self._start = shape_of(self.kwargs.get("input_ids"))[1] if is_continued else 1  # of the new tokens
            self.eos_ids = as_list(option_of(pipeline.model, self.kwargs, "eos_token_id"))
            self._add_processors(grammars)

    def answer(self, output: Any, text: Callable[[], str]) -> list[dict[str, Any]]:
        """What the pipeline would return for the output of `generate`. `text` gives the new text of its one row."""
        pipeline, given = self._pipeline, self._inputs.get("prompt_text")
        form = getattr(self._decoding.get("return_type"), "name", "FULL_TEXT")
        if form == "TENSORS" or not hasattr(output, "shape") or len(output) != 1 or self._decodes_otherwise(output):
            return pipeline.postprocess(self._forward(lambda **kwargs: output), **self._decoding)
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

    def _decodes_otherwise(self, output: Any) -> bool:
        """Whether the answer is wanted in a form that no stream has: cleaned up, parsed, or as its tokens."""
        tokenizer, options = self._tokenizer, self._decoding
        has_prompt = "prompt_text" in self._inputs
        if not has_prompt and int(output[0, 0]) not in tokenizer.all_special_ids:  # a start token that is a word
            return True
        cleans_unasked = has_prompt and (is_transformers_before(5) or tokenizer.clean_up_tokenization_spaces)
        cleans = options.get("clean_up_tokenization_spaces", cleans_unasked)
        keeps_tokens = options.get("return_tensors") or options.get("skip_special_tokens") is False
        return bool(cleans is not False or keeps_tokens or getattr(tokenizer, "response_template", None))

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

        sampling, kwargs, added = self._request.sampling, self.kwargs, list[Any]()
        if sampling.presence_penalty or sampling.frequency_penalty:
            added.append(Penalties(sampling.presence_penalty or 0, sampling.frequency_penalty or 0))
        if sampling.grammar:
            added.append(grammars().constraint(sampling.grammar))
        if added:
            kwargs["logits_processor"] = LogitsProcessorList([*(kwargs.get("logits_processor") or ()), *added])
        if self._request.stop:
            criterion = StopCriterion(self._request.stop, self._tokenizer, self._start)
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


def _pipeline_options(request: GenerationRequest) -> dict[str, Any]:
    options = {name: value for name, value in request.pipeline_options.items() if name not in _WITHOUT_EFFECT}
    sampling = request.sampling.as_dict()
    options |= {name: sampling[name] for name in GenerateOptions.__struct_fields__ if name in sampling}
    if request.tools:
        options["tools"] = request.tools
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


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For a template that knows no tools, and would drop them: calls and results as text, and the tools first."""
    if not tools and not any(message.get("tool_calls") for message in messages):
        return messages
    first, *others = map(_as_text, messages)
    return [_with_instructions(first, tools) if tools else first, *others]


def _with_instructions(message: Message, tools: list[dict[str, Any]]) -> Message:
    """The message with the tools described after a system's own words, or before anyone else's."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed)
    content: Any = message["content"] or ""
    is_system = message["role"] == "system"
    added: Any = f"\n\n{instructions}" if is_system else f"{instructions}\n\n"
    if isinstance(content, list):
        added = [{"type": "text", "text": added}]
    return message | {"content": content + added if is_system else added + content}


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    functions = (call.get("function", call) if isinstance(call, dict) else call for call in calls)
    written = "".join(f"<tool_call>{json.dumps(one, ensure_ascii=False)}</tool_call>" for one in functions)
    return {"role": message["role"], "content": f"{message['content'] or ''}{written}"}
