"""What the tasks from text to text share. Each prompt becomes a `GenerationRequest`, and goes to a generator."""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from msgspec import structs

from sagemaker_hf_inference.core.coroutines import Coro, gather, to_thread
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import GenerationRequest, ServerOptions, as_list, set_fields
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.generation import generate, limits
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.grammar import Grammars
from sagemaker_hf_inference.generation.output import OutputProcessor, TokenStream, details_of
from sagemaker_hf_inference.generation.prompt import Prompt, follows_one_sequence, without_empty_options
from sagemaker_hf_inference.tasks.base import (
    CHARACTERS_PER_TOKEN,
    NO_TRUNCATION,
    Call,
    Prediction,
    count_characters,
    each_input,
    is_chat,
)
from sagemaker_hf_inference.tasks.generating import GeneratingTask, check_chat, spend_generation
from sagemaker_hf_inference.tasks.text.long_texts import clip, count_tokens, exceeds

_MOST_TOKENS_PER_CHARACTER = 4  # one for each of its bytes
_FOR_ANY_PIPELINE = ("stop", "stop_strings", "seed")
_ONLY_ON_TORCH = (
    *("details", "top_n_tokens", "grammar", "truncate", "stop_sequences", "presence_penalty", "frequency_penalty"),
    *("watermark", "decoder_input_details", "best_of", *ServerOptions.__struct_fields__),
)
_LOAD_CODE = ("custom_generate", "trust_remote_code")


class Generation(GeneratingTask):
    """Text from text, whole or token by token."""

    csv_fields = ()
    streams = True

    def prepare(self, options: EngineOptions) -> None:
        if self.is_stock:  # "truncation" keeps to the tokenizer's limit, and many are saved with none
            tokenizer = self.model.tokenizer
            tokenizer.model_max_length = min(tokenizer.model_max_length, self.context.tokens)
        super().prepare(options)

    @property
    def context(self) -> limits.Context:
        return limits.prompt_context(self.model.model, self.settings)

    @property
    def can_stream(self) -> bool:
        """Whether a loop in PyTorch makes the tokens."""
        return getattr(self.model, "framework", "pt") == "pt"

    @property
    def takes_requests(self) -> bool:
        """Whether it honours all of a `GenerationRequest`. Any other pipeline gets its parameters as they came."""
        return self.is_stock and self.can_stream

    def estimate(self, call: Call, budget: Budget) -> None:
        prompts, request = each_input(call.inputs), self._request(call)
        budget.spend(Limit.INPUTS, len(prompts))
        parameters = call.parameters | set_fields(request.sampling)
        spend_generation(self.model, parameters, len(prompts), budget)
        if self.is_ours:
            self._check_inputs(call.inputs)
        if call.stream and not (isinstance(call.inputs, str) or is_chat(call.inputs)):
            raise InferenceError("A stream answers one text or one chat. Send each in a request of its own.")
        if call.stream and not self.can_stream:
            raise InferenceError('TensorFlow models cannot stream. Leave out "stream".')
        has_several = any(parameters.get(name) not in (None, 1) for name in ("num_beams", "num_return_sequences"))
        if has_several and follows_one_sequence(request):
            raise InferenceError(
                'A stream, "details", "top_n_tokens" and "grammar" follow one sequence. '
                'Leave out "num_beams" and "num_return_sequences".'
            )
        if self.is_stock:  # a subclass may do anything with a prompt, such as split it
            self._check_prompts(prompts, request, budget)

    def count_passes(self, estimate: Budget) -> float:
        return estimate.spent.get(Limit.INPUTS.name, 0)

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        """Generate for each of a list's prompts on its own, so that none waits for another's longer answer."""
        prompts, request = each_input(call.inputs), self._request(call)
        truncated = [place for place, one in enumerate(prompts) if self.is_stock and self._is_truncated(one, request)]
        if not self._is_typed(call):
            return Prediction((yield from self._call_pipeline(call, request)), truncated)
        if call.stream:
            return Prediction(self._stream(call, structs.replace(request, prompt=call.inputs)), truncated)
        works = (self.beside_others(self._answer(call, one)) for one in _one_for_each(prompts, request))
        answers = yield from gather(works, self.has_room)
        if prompts is not call.inputs:
            return Prediction(answers[0], truncated)
        is_flat = self.kind != "TextGeneration" and all(len(answer) == 1 for answer in answers)  # as in the pipelines
        return Prediction([answer[0] for answer in answers] if is_flat else answers, truncated)

    def _is_typed(self, call: Call) -> bool:
        """A hook may also hand a stock pipeline what only that can read, such as a data set."""
        return self.takes_requests and all(isinstance(one, str) or is_chat(one) for one in each_input(call.inputs))

    def _request(self, call: Call) -> GenerationRequest:
        """All of a call but its prompts."""
        request = structs.replace(call.generation or GenerationRequest(), stream=call.stream, pipeline_options={})
        if self._is_typed(call):
            request = request.with_parameters(call.parameters)
        else:
            request = request.with_parameters({name: call.parameters.get(name) for name in _FOR_ANY_PIPELINE})
            request.pipeline_options = {k: v for k, v in call.parameters.items() if k not in _FOR_ANY_PIPELINE}
        if not call.stream:  # which a hook may have chosen for a protocol; the handler then parses the whole answer
            request.wants_deltas, request.include_stop, request.tool_choice = False, True, None
        elif not request.wants_deltas:  # each event has its token
            request.logprobs = request.logprobs or 0
        return request

    def _answer(self, call: Call, request: GenerationRequest) -> Coro[list[dict[str, Any]]]:
        with self.blaming_model(call.parameters):
            prompt, processor = self._prepared(call, request)
            has_details = request.logprobs is not None
            output = yield from self._generate(call, prompt, request, processor if has_details else None)
            listed = processor.whole() if has_details else None
            answer = prompt.answer(output, lambda: (listed or processor.whole(prompt.split(output))).text)
        if listed:
            answer[0]["details"] = details_of(listed, request.sampling.seed)
        return answer

    def _stream(self, call: Call, request: GenerationRequest) -> TokenStream:
        def generating(prompt: Prompt, processor: OutputProcessor) -> Coro[None]:
            with self.blaming_model(call.parameters):
                yield from self._generate(call, prompt, request, processor)

        with self.blaming_model(call.parameters):
            prompt, processor = self._prepared(call, request)
        return _as_stream(processor, generating(prompt, processor), request, call.inputs)

    def _prepared(self, call: Call, request: GenerationRequest) -> tuple[Prompt, OutputProcessor]:
        lengths = ("max_new_tokens", "max_length")
        sources = set_fields(request.sampling), request.pipeline_options, self.model._forward_params
        has_length = any(source.get(name) for source in sources for name in lengths)
        request.fills_context &= self.kind == "TextGeneration" and not has_length
        if request.fills_context:
            most = min(self.context.tokens, int(call.budget.share_of(Limit.GENERATED_TOKENS)))
            request.sampling = structs.replace(request.sampling, max_new_tokens=most)
        prompt = Prompt(self.model, request, self.chat_format, lambda: self._grammars)
        return prompt, OutputProcessor(request, self.model, prompt.eos_ids, self.chat_format)

    def _generate(
        self, call: Call, prompt: Prompt, request: GenerationRequest, processor: OutputProcessor | None
    ) -> Coro[Any]:
        """The output of `generate`. The processor gets each token as it comes."""
        model = self.model.model
        if not generate.has_stock_generate(model) or any(map(prompt.kwargs.get, _LOAD_CODE)):
            return (
                yield from _as_a_script(partial(model.generate, **prompt.kwargs), self._listener(request, processor))
            )
        generators = generate.generators_of(model) or generate.Generators(model, [])
        checked = limits.CheckedCall(model, prompt.kwargs, call.budget, call.is_callers)
        with checked.running(call.usage, fills_context=request.fills_context):
            original = partial(generate.unpatched_generate, model)
            checked.output = yield from generators.generate(
                generate.GenerateCall(original, checked.kwargs, checked.usage, request, processor, self.generates)
            )
        return checked.output

    def _call_pipeline(self, call: Call, request: GenerationRequest) -> Coro[Any]:
        """For a script's own class of pipeline, or TensorFlow's, which may read any parameter in its own way."""
        options = without_empty_options(request.pipeline_options)
        options |= {"stop_strings": request.stop, "tokenizer": self.model.tokenizer} if request.stop else {}
        options |= {"num_beams": 1} if call.stream else {}
        seed, request.sampling.seed = request.sampling.seed, None

        def run() -> Any:
            with _seeded(seed):
                return self.call_model(call.inputs, options)

        if not call.stream:
            return (yield from _as_a_script(run, self._listener(request, None)))
        eos_ids = as_list(options.get("eos_token_id")) or self._eos_ids
        processor = OutputProcessor(request, self.model, eos_ids, self.chat_format)
        return _as_stream(processor, _as_a_script(run, self._listener(request, processor)), request, call.inputs)

    def _listener(self, request: GenerationRequest, processor: OutputProcessor | None) -> generate.Listener:
        return generate.Listener(request, self.chat_format, processor)

    @property
    def _eos_ids(self) -> list[int]:
        return as_list(self.model.model.generation_config.eos_token_id)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.model.tokenizer)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.model.tokenizer, self.model.model.config.get_text_config(decoder=True), self._eos_ids)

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

    def _check_prompts(self, prompts: list[Any], request: GenerationRequest, budget: Budget) -> None:
        """Check all now, so that the last is refused before the first is answered."""
        options, context = request.pipeline_options, self.context
        if not self.can_stream and (names := [name for name in _ONLY_ON_TORCH if name in options]):
            raise InferenceError(f'Only a PyTorch model takes "{names[0]}". Leave it out.')
        if request.truncate and any(map(is_chat, prompts)):
            raise InferenceError('"truncate" cuts a text, and these are messages. Leave it out, and send fewer.')
        if isinstance(stop := options.get("stop_sequence"), str) and not count_tokens(stop, self.model.tokenizer):
            raise InferenceError('The "stop_sequence" makes no token of this model\'s. Use "stop" instead.')
        lengths = (count_characters(prompt) / CHARACTERS_PER_TOKEN for prompt in prompts)
        budget.spend(Limit.TOKENS, sum(min(length, context.tokens) for length in lengths))
        for prompt in prompts:
            if isinstance(prompt, str) and not self._kept_tokens(prompt, request):
                self._check_length(self._as_read(prompt, request), context, request)

    def _check_length(self, prompt: str, context: limits.Context, request: GenerationRequest) -> None:
        """Refuse a prompt that does not fit, and name the parameters that would truncate it."""
        tokenizer = self.model.tokenizer
        if len(prompt) * _MOST_TOKENS_PER_CHARACTER < context.tokens:
            return
        option = '"truncation": true'
        if self.kind == "TextGeneration":  # whose answer needs room in the same context
            new = min(self._new_tokens(request), context.tokens // 2)
            truncation = '"truncate"' if self.takes_requests else '"truncation": true, "max_length"'
            option = f'{truncation}: {context.tokens - new}, "max_new_tokens": {new}'
        if len(clip(prompt, context.tokens, tokenizer, self.settings)) < len(prompt):
            raise context.too_long(f"The text has {len(prompt)} characters", option)
        context.check(count_tokens(prompt, tokenizer) + tokenizer.num_special_tokens_to_add(), option)

    def _is_truncated(self, prompt: Any, request: GenerationRequest) -> bool:
        kept = (isinstance(prompt, str) or is_chat(prompt)) and self._kept_tokens(prompt, request)
        return bool(kept and exceeds(self._as_read(prompt, request), kept, self.model.tokenizer, self.settings))

    def _kept_tokens(self, prompt: Any, request: GenerationRequest) -> int | None:
        """The most tokens that the parameters leave of a prompt, if they truncate it at all."""
        options = self.model._preprocess_params | request.pipeline_options
        options |= options.get("tokenizer_encode_kwargs") or {}
        most, bounds = self.model.tokenizer.model_max_length, [request.truncate]
        length = options.get("max_length") if self.kind == "TextGeneration" else None
        if options.get("truncation") is None:  # a tokenizer that is given a length truncates a text unless told not to
            bounds.append(length if isinstance(prompt, str) else None)
        elif options["truncation"] not in NO_TRUNCATION:
            bounds.append(length or most)
        if options.get("handle_long_generation"):
            bounds.append(max(most - self._new_tokens(request), 1))
        return min(filter(None, bounds), default=None)

    def _new_tokens(self, request: GenerationRequest) -> int:
        options = self.model._preprocess_params | request.pipeline_options
        return request.sampling.max_new_tokens or options.get("max_new_tokens") or limits.DEFAULT_NEW_TOKENS

    def _as_read(self, prompt: Any, request: GenerationRequest) -> str:
        """A prompt as the pipeline gives it to the tokenizer."""
        if is_chat(prompt):
            return self.model.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        prefix = (self.model._preprocess_params | request.pipeline_options).get("prefix")
        return (prefix or getattr(self.model, "prefix", None) or "") + prompt


def _one_for_each(prompts: list[Any], request: GenerationRequest) -> Iterator[GenerationRequest]:
    """Each prompt gets a seed of its own, so that equal prompts have other samples."""
    seed = request.sampling.seed
    for index, prompt in enumerate(prompts):
        sampling = structs.replace(request.sampling, seed=None if seed is None else (seed + index) % 2**64)
        yield structs.replace(request, prompt=prompt, sampling=sampling)


def _as_stream(processor: OutputProcessor, work: Coro[Any], request: GenerationRequest, prompt: Any) -> TokenStream:
    repeats_prompt = request.pipeline_options.get("return_full_text") and isinstance(prompt, str)
    return TokenStream(processor.stream(work), prompt if repeats_prompt else "", as_deltas=request.wants_deltas)


def _as_a_script(work: Callable[[], Any], listener: generate.Listener) -> Coro[Any]:
    """Call others' code that calls `generate`. The patches then check that call, and report its tokens."""

    def run() -> Any:
        with generate.setting(generate.listener, listener):
            return work()

    return (yield from to_thread(run)) if listener.request.stream else run()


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
