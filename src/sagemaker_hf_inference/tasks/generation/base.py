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
from sagemaker_hf_inference.engines.patching import generate
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.tasks.base import Call, Prediction, each_input, is_chat
from sagemaker_hf_inference.tasks.generation import context_length, tools
from sagemaker_hf_inference.tasks.generation.checks import CheckedGeneration
from sagemaker_hf_inference.tasks.generation.grammar import Grammars
from sagemaker_hf_inference.tasks.generation.parameters import Arguments, last_tokens, plain_arguments, stock_arguments
from sagemaker_hf_inference.tasks.generation.streaming import Transcript
from sagemaker_hf_inference.threads import pausable
from sagemaker_hf_inference.waiting import Pausable, together


class Generation(CheckedGeneration):
    csv_fields: Sequence[Fields] = ()
    streams = True

    def answer_in_parts(self, call: Call) -> Pausable[Prediction]:
        """Generate for each of a list's prompts on its own, so that none waits for another's longer answer."""
        if call.stream:
            return Prediction(self._stream(call))
        prompts = each_input(call.inputs)
        if prompts is not call.inputs or not prompts or not self.reads_parameters:
            return Prediction((yield from self.beside_others(partial(self._answer, call))))
        seed = call.parameters.get("seed")
        singles = (
            replace(
                call, inputs=[prompt], parameters=call.parameters | {"seed": seed if seed is None else seed + index}
            )
            for index, prompt in enumerate(prompts)
        )
        answers = yield from together(
            (self.beside_others(partial(self._answer, one)) for one in singles), self.has_room
        )
        return Prediction([answer for (answer,) in answers])

    def _answer(self, call: Call) -> Any:
        arguments = self._arguments(call)
        if not arguments.has_details:
            return self._generate(call, arguments, None)
        answer = self._generate(
            call, arguments, transcript := Transcript(self.model, self._ends(call), arguments.stops)
        )
        only = answer[0][0] if isinstance(answer[0], list) else answer[0]
        only["details"] = details_of(list(transcript.read(has_ended=True)), arguments.seed)
        return answer

    def _stream(self, call: Call) -> TokenStream:
        arguments = self._arguments(call)
        arguments.keywords["num_beams"] = 1
        repeats = arguments.keywords.get("return_full_text") and isinstance(call.inputs, str)
        transcript = Transcript(self.model, self._ends(call), arguments.stops, call.inputs if repeats else "")
        return TokenStream(transcript.stream(pausable(partial(self._generate, call, arguments, transcript))))

    def _arguments(self, call: Call) -> Arguments:
        if not self.reads_parameters:
            return plain_arguments(call.parameters, self.model.tokenizer)
        return stock_arguments(call.parameters, self.model.tokenizer, lambda: self._grammars, streams=call.stream)

    def _generate(self, call: Call, arguments: Arguments, transcript: Transcript | None) -> Any:
        """Call the pipeline for one prompt, which may be in a list."""
        keywords, extras = arguments.keywords, generate.Extras()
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
            for one in answer[0] if isinstance(answer[0], list) else answer:
                if (text := one.get("generated_text")) and text[: len(prompt)] == prompt:
                    one["generated_text"] = given + text[len(prompt) :]
        return answer

    def _prompt_for(self, given: Any, arguments: Arguments) -> Any:
        tokenizer = self.model.tokenizer
        if is_chat(given) and not tools.knows_tools(tokenizer):
            return tools.with_tools_as_text(given, arguments.keywords.pop("tools", None))
        is_cut = isinstance(given, str) and arguments.truncate
        return last_tokens(given, arguments.truncate or 0, tokenizer) if is_cut else given

    def _has_no_length(self, keywords: dict[str, Any]) -> bool:
        sources = keywords, self.model._forward_params
        has_length = any(source.get(name) for source in sources for name in ("max_new_tokens", "max_length"))
        return self.kind == "TextGeneration" and not has_length

    def _ends(self, call: Call | None = None) -> list[int]:
        ends = call.parameters.get("eos_token_id") if call else None
        ends = self.model.model.generation_config.eos_token_id if ends is None else ends
        return ends if isinstance(ends, list) else [] if ends is None else [ends]

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.model.tokenizer, self.model.model.config.get_text_config(decoder=True), self._ends())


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
