"""What a request to write text may ask for, checked before any of it runs."""

import json
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.base import (
    CHARACTERS_PER_TOKEN,
    Call,
    count_characters,
    each_input,
    flattened,
    is_chat,
)
from sagemaker_hf_inference.tasks.generation import context_length, languages
from sagemaker_hf_inference.tasks.generation.overlap import GeneratingTask
from sagemaker_hf_inference.tasks.generation.parameters import require_one_sequence
from sagemaker_hf_inference.tasks.parameters import tables
from sagemaker_hf_inference.tasks.text.clipping import NO_TRUNCATION, clip, count_tokens, exceeds, require_encodable

_MOST_TOKENS_PER_CHARACTER = 4  # one for each of its bytes


class CheckedGeneration(GeneratingTask):
    def prepare(self, options: EngineOptions) -> None:
        if self.is_stock:
            # "truncation" keeps to the tokenizer's limit, and many are saved with none.
            tokenizer = self.model.tokenizer
            context = context_length.of_prompt(self.model.model, self.settings)
            tokenizer.model_max_length = min(tokenizer.model_max_length, context.tokens)
            languages.warn_of_unknown_pair(self.model)
        super().prepare(options)

    @property
    def can_stream(self) -> bool:
        """Whether a loop in PyTorch writes the tokens."""
        return getattr(self.model, "framework", "pt") == "pt"

    @property
    def reads_parameters(self) -> bool:
        """Whether it takes our parameters beside the pipeline's, such as a grammar."""
        return self.is_stock and self.can_stream

    def estimate(self, call: Call, budget: Budget) -> None:
        prompts = each_input(call.inputs)
        budget.spend(Limit.INPUTS, len(prompts))
        spend_generation(self.model, call.parameters, len(prompts), budget)
        if self.is_ours:
            self._check_inputs(call.inputs)
        if call.stream:
            self._check_stream(call)
        if self.known_parameters is None:  # a subclass may do anything with a prompt, such as split it
            return
        self._check_parameters(call)
        stop = call.parameters.get("stop_sequence")
        if isinstance(stop, str) and not count_tokens(stop, self.model.tokenizer):
            raise InferenceError('The "stop_sequence" makes no token of this model\'s. Use "stop" instead.')
        context = context_length.of_prompt(self.model.model, self.settings)
        lengths = [count_characters(prompt) for prompt in prompts]
        budget.spend(Limit.TOKENS, sum(min(length / CHARACTERS_PER_TOKEN, context.tokens) for length in lengths))
        # Counted now, so that the last prompt is refused before the first is answered.
        for prompt in prompts:
            if isinstance(prompt, str) and not self._kept_tokens(prompt, call.parameters):
                self._check_length(self._as_read(prompt, call.parameters), context, call.parameters)

    def truncated_prompts(self, call: Call) -> list[int]:
        """The places of the prompts that the call's parameters shorten."""
        return [
            place
            for place, prompt in enumerate(each_input(call.inputs) if self.is_stock else ())
            if (isinstance(prompt, str) or is_chat(prompt))
            and (kept := self._kept_tokens(prompt, call.parameters))
            and exceeds(self._as_read(prompt, call.parameters), kept, self.model.tokenizer, self.settings)
        ]

    def count_passes(self, estimate: Budget) -> float:
        return estimate.spent.get(Limit.INPUTS.name, 0)

    def _check_parameters(self, call: Call) -> None:
        require_one_sequence(call.parameters, streams=False)
        languages.check_languages(self.model, call.parameters)
        if call.parameters.get("truncate") and any(map(is_chat, each_input(call.inputs))):
            raise InferenceError('"truncate" cuts a text, and these are messages. Leave it out, and send fewer.')
        ours = [name for name in tables.OF_TEXT_GENERATION_INFERENCE if name in call.parameters]
        if ours and not self.reads_parameters:
            raise InferenceError(f'Only a PyTorch model takes "{ours[0]}". Leave it out.')

    def _check_inputs(self, inputs: Any) -> None:
        prompts = each_input(inputs)
        if not prompts or len(set(map(is_chat, prompts))) > 1:
            raise self.wrong_input(inputs)
        for prompt in prompts:
            if not is_chat(prompt):
                self.text(prompt)
            elif self.name != "text-generation" or not self.model.tokenizer.chat_template:
                raise InferenceError("This model has no chat template, so it takes no messages. Send a text.")
            else:
                check_chat(prompt)

    def _check_stream(self, call: Call) -> None:
        if not (isinstance(call.inputs, str) or is_chat(call.inputs)):
            raise InferenceError("A stream answers one text or one chat. Send each in a request of its own.")
        require_one_sequence(call.parameters, streams=True)
        if not self.can_stream:
            raise InferenceError('TensorFlow models cannot stream. Leave out "stream".')

    def _check_length(self, prompt: str, context: context_length.Context, parameters: dict[str, Any]) -> None:
        """Refuse a prompt that does not fit, and name the parameters that would truncate it."""
        tokenizer = self.model.tokenizer
        if len(prompt) * _MOST_TOKENS_PER_CHARACTER < context.tokens:
            return
        option = '"truncation": true'
        if self.kind == "TextGeneration":  # whose answer needs room in the same context
            new = min(parameters.get("max_new_tokens") or context_length.DEFAULT_NEW_TOKENS, context.tokens // 2)
            truncation = '"truncate"' if self.reads_parameters else '"truncation": true, "max_length"'
            option = f'{truncation}: {context.tokens - new}, "max_new_tokens": {new}'
        if len(clip(prompt, context.tokens, tokenizer, self.settings)) < len(prompt):
            raise context.too_long(f"The text has {len(prompt)} characters", option)
        context.check(count_tokens(prompt, tokenizer) + tokenizer.num_special_tokens_to_add(), option)

    def _kept_tokens(self, prompt: Any, parameters: dict[str, Any]) -> int | None:
        """The most tokens that the parameters leave of a prompt, if they truncate it at all."""
        options = self.model._preprocess_params | parameters | (parameters.get("tokenizer_encode_kwargs") or {})
        most, limits = self.model.tokenizer.model_max_length, [options.get("truncate")]
        length = options.get("max_length") if self.kind == "TextGeneration" else None
        if options.get("truncation") is None:  # a tokenizer that is given a length truncates a text unless told not to
            limits.append(length if isinstance(prompt, str) else None)
        elif options["truncation"] not in NO_TRUNCATION:
            limits.append(length or most)
        if options.get("handle_long_generation"):
            limits.append(max(most - (options.get("max_new_tokens") or context_length.DEFAULT_NEW_TOKENS), 1))
        return min(filter(None, limits), default=None)

    def _as_read(self, prompt: Any, parameters: dict[str, Any]) -> str:
        """A prompt as the pipeline gives it to the tokenizer."""
        if is_chat(prompt):
            return self.model.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        prefix = (self.model._preprocess_params | parameters).get("prefix") or getattr(self.model, "prefix", None)
        return (prefix or "") + prompt


def spend_generation(pipeline: Any, parameters: dict[str, Any], count: int, budget: Budget) -> None:
    """Spend the most that a pipeline may generate for so many inputs."""
    # Each version of transformers keeps a pipeline's defaults in another place.
    sources = [
        flattened(parameters),
        pipeline._forward_params,
        getattr(pipeline, "_generation_defaults", None) or {},
        getattr(getattr(pipeline, "generation_config", None), "__dict__", {}),
    ]

    def option(*names: str) -> int:
        return next((one[name] for one in sources for name in names if isinstance(one.get(name), int)), 1)

    beams = max(option("num_beams"), option("num_return_sequences"))
    Limit.BEAMS.check(beams, budget.settings)
    budget.spend(Limit.SEQUENCES, count * beams)
    budget.spend(Limit.GENERATED_TOKENS, count * beams * option("max_new_tokens", "max_length"))


def check_chat(messages: list[dict[str, Any]]) -> None:
    """Refuse messages that are no chat. What their content may be is for the model's template to say."""
    for message in messages:
        has_content = "content" in message and isinstance(message["content"], str | list | None)
        if not (isinstance(message["role"], str) and has_content):
            raise InferenceError('Each message needs a "role", and a text or a list of parts as its "content".')
    require_encodable(json.dumps(messages, ensure_ascii=False, default=str))
