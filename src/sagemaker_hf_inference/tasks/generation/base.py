"""Tasks that write text, whole or token by token."""

import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.codecs.events import TokenStream, details_of
from sagemaker_hf_inference.core.coroutines import Coro, gather, to_thread
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.generation.grammar import Grammars
from sagemaker_hf_inference.patches.engines import generate
from sagemaker_hf_inference.tasks.base import Call, Prediction, each_input, is_chat
from sagemaker_hf_inference.tasks.generation import context_length, tools
from sagemaker_hf_inference.tasks.generation.checks import CheckedGeneration
from sagemaker_hf_inference.tasks.generation.parameters import Arguments, last_tokens, plain_arguments, stock_arguments
from sagemaker_hf_inference.tasks.generation.streaming import Transcript


class Generation(CheckedGeneration):
    csv_fields: Sequence[Fields] = ()
    streams = True

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        """Generate for each of a list's prompts on its own, so that none waits for another's longer answer."""
        truncated = self.truncated_prompts(call)
        if call.stream:
            return Prediction(self._stream(call), truncated)
        prompts = each_input(call.inputs)
        if prompts is not call.inputs or not prompts or not self.reads_parameters:
            return Prediction((yield from self.beside_others(partial(self._answer, call))), truncated)
        works = (self.beside_others(partial(self._answer, one)) for one in _one_for_each_prompt(call))
        answers = yield from gather(works, self.has_room)
        return Prediction([answer for (answer,) in answers], truncated)

    def _answer(self, call: Call) -> Any:
        arguments = self._arguments(call)
        if not arguments.has_details:
            return self._generate(call, arguments, None)
        transcript = Transcript(self.model, self._eos_ids(call), arguments.stops)
        answer = self._generate(call, arguments, transcript)
        only = answer[0][0] if isinstance(answer[0], list) else answer[0]
        only["details"] = details_of(list(transcript.read(has_ended=True)), arguments.seed)
        return answer

    def _stream(self, call: Call) -> TokenStream:
        arguments = self._arguments(call)
        arguments.keywords["num_beams"] = 1
        repeats = arguments.keywords.get("return_full_text") and isinstance(call.inputs, str)
        transcript = Transcript(self.model, self._eos_ids(call), arguments.stops, call.inputs if repeats else "")
        return TokenStream(transcript.stream(to_thread(partial(self._generate, call, arguments, transcript))))

    def _arguments(self, call: Call) -> Arguments:
        if not self.reads_parameters:
            return plain_arguments(call.parameters, self.model.tokenizer)
        return stock_arguments(call.parameters, self.model.tokenizer, lambda: self._grammars, streams=call.stream)

    def _generate(self, call: Call, arguments: Arguments, transcript: Transcript | None) -> Any:
        """Call the pipeline for one prompt, which may be in a list."""
        keywords = arguments.keywords
        extras = generate.Extras()
        if transcript:
            extras = generate.Extras(None, transcript.on_prompt, transcript.on_token, arguments.alternatives)
        if not self.reads_parameters:
            with _seeded(arguments.seed), generate.asking(extras):
                return self.call_model(call.inputs, keywords)
        extras = replace(extras, seed=arguments.seed)
        if call.fills_context and self._has_no_length(keywords):
            context = context_length.of_decoder(self.model.model, self.settings)
            keywords["max_new_tokens"] = min(context.tokens, int(call.budget.share_of(Limit.GENERATED_TOKENS)))
            extras = replace(extras, fills_context=True)
        with generate.asking(extras):
            given = each_input(call.inputs)[0]
            prompt = self._prompt_for(given, arguments)
            answer = self.call_model([prompt] if each_input(call.inputs) is call.inputs else prompt, keywords)
        if prompt != given and self.kind == "TextGeneration" and keywords.get("return_full_text") is not False:
            _restore_prompt(answer, prompt, given)
        return answer

    def _prompt_for(self, given: Any, arguments: Arguments) -> Any:
        """What the model reads: a chat with its tools written out if need be, or a text less what "truncate" drops."""
        tokenizer = self.model.tokenizer
        if is_chat(given) and not tools.knows_tools(tokenizer):
            return tools.with_tools_as_text(given, arguments.keywords.pop("tools", None))
        if isinstance(given, str) and arguments.truncate:
            return last_tokens(given, arguments.truncate, tokenizer)
        return given

    def _has_no_length(self, keywords: dict[str, Any]) -> bool:
        sources = keywords, self.model._forward_params
        has_length = any(source.get(name) for source in sources for name in ("max_new_tokens", "max_length"))
        return self.kind == "TextGeneration" and not has_length

    def _eos_ids(self, call: Call | None = None) -> list[int]:
        """The tokens that end an answer: the call's own, or else the model's."""
        ids = call.parameters.get("eos_token_id") if call else None
        if ids is None:
            ids = self.model.model.generation_config.eos_token_id
        if ids is None:
            return []
        return ids if isinstance(ids, list) else [ids]

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.model.tokenizer, self.model.model.config.get_text_config(decoder=True), self._eos_ids())


def _one_for_each_prompt(call: Call) -> Iterator[Call]:
    """Split a call with a list of prompts. Each gets a seed of its own, so that equal prompts have other samples."""
    seed = call.parameters.get("seed")
    for index, prompt in enumerate(call.inputs):
        parameters = call.parameters | {"seed": None if seed is None else seed + index}
        yield replace(call, inputs=[prompt], parameters=parameters)


def _restore_prompt(answer: list[Any], prompt: Any, given: Any) -> None:
    """Have each generated text or chat begin with what the caller gave, in place of the prompt that the model read."""
    for one in answer[0] if isinstance(answer[0], list) else answer:
        if (text := one.get("generated_text")) and text[: len(prompt)] == prompt:
            one["generated_text"] = given + text[len(prompt) :]


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Seed all of a call that may draw from anywhere. Left seeded, the next caller's samples would follow from it."""
    if seed is None:
        yield
        return
    import transformers

    transformers.set_seed(seed % 2**32)
    try:
        yield
    finally:
        transformers.set_seed(secrets.randbits(32))
        if torch := sys.modules.get("torch"):
            torch.seed()  # a short seed would pass for the script's own, whose samples stay on `generate`
