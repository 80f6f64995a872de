"""What a request to write text may ask for, checked before any of it runs."""

import json
from typing import Any

from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Budget, Limit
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
from sagemaker_hf_inference.tasks.text.clipping import NO_TRUNCATION, clip, count_tokens, require_encodable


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
        if not self._is_truncated(call.parameters):
            # Counted now, so that the last prompt is refused before the first is answered.
            for prompt in prompts:
                if isinstance(prompt, str) and len(prompt) > context.tokens:
                    self._check_length(prompt, context, call.parameters)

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
        option = '"truncation": true'
        if self.kind == "TextGeneration":  # whose answer needs room in the same context
            new = min(parameters.get("max_new_tokens") or context_length.DEFAULT_NEW_TOKENS, context.tokens // 2)
            truncation = '"truncate"' if self.reads_parameters else '"truncation": true, "max_length"'
            option = f'{truncation}: {context.tokens - new}, "max_new_tokens": {new}'
        if len(clip(prompt, context.tokens, self.model.tokenizer, self.settings)) < len(prompt):
            raise context.too_long(f"The text has {len(prompt)} characters", option)
        context.check(count_tokens(prompt, self.model.tokenizer), option)

    def _is_truncated(self, parameters: dict[str, Any]) -> bool:
        options = self.model._preprocess_params | parameters | (parameters.get("tokenizer_encode_kwargs") or {})
        if options.get("truncate"):
            return True
        if options.get("truncation") is None:  # a tokenizer that is given a length truncates unless told not to
            is_tokenizers_length = self.kind == "TextGeneration" and options.get("max_length")
            return bool(is_tokenizers_length or options.get("handle_long_generation"))
        return options["truncation"] not in NO_TRUNCATION or bool(options.get("handle_long_generation"))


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
