"""The bodies of OpenAI's chat and completions, with what vLLM and TGI add to them, as typed requests."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import (
    Alternatives,
    BadWords,
    Count,
    GenerateOptions,
    GenerationRequest,
    Grammar,
    LongText,
    Message,
    NonNegative,
    Penalty,
    SamplingParams,
    Stop,
    StopTokenIds,
    TemplateVariables,
    TokenId,
    as_list,
    pack,
    set_fields,
)
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Description
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.generation.chat_format import REASONING_KEYS
from sagemaker_hf_inference.generation.tools import Tools
from sagemaker_hf_inference.server.calls import Body, listed, without_nulls
from sagemaker_hf_inference.server.choices import Asked

_COMPLETION_TOKENS = 16  # OpenAI's default
_MIN_TEMPERATURE = 1e-6  # a lower one makes the scores infinite
# They are for billing, or for speed.
WITHOUT_EFFECT: tuple[str, ...] = ("user", "safety_identifier", "metadata", "store", "service_tier")
WITHOUT_EFFECT += ("prediction", "prompt_cache_options", "prompt_cache_key", "prompt_cache_retention")
# Options that are not supported, with the values that ask for what happens anyway.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    **dict.fromkeys(["echo", "use_beam_search"], (False,)),
    **dict.fromkeys(["functions", "suffix", "allowed_token_ids", "guided_grammar"], ("", [])),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], (True,)),
    "modalities": (["text"],),
}
_DEFAULTS = GenerateOptions(do_sample=True, temperature=1, top_k=0)  # a pipeline's are 0.7 and 50
_ROLES = {"developer": "system", "function": "tool"}
# What -1 stands for, as vLLM's clients write it. A "top_k" of -1 holds against the model's own.
_AT_MINUS_ONE = {"top_k": 0, "min_p": None, "repetition_penalty": None, "truncate": None, "max_length": None}
_FORMATS = '{"type": "json_object"}, or {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
_Biases = Annotated[
    dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")], Annotated[float, Meta(ge=-100, le=100)]],
    Meta(max_length=1000, description="an object that gives up to 1000 token ids a number from -100 to 100"),
]


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None

    def for_template(self) -> dict[str, str]:
        if self.type == "image_url" and self.image_url:
            return {"type": "image", "image": self.image_url.url}
        if (text := self.refusal if self.text is None else self.text) is None:
            raise InferenceError('The content of "messages" must be text and pictures.')
        return {"type": "text", "text": text}


class FunctionCall(Struct):
    name: str
    arguments: Any = None  # JSON in a text


class CustomCall(Struct):
    name: str
    input: str = ""


class EarlierCall(Struct):
    id: str | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def for_template(self) -> dict[str, Any]:
        """Chat templates take the arguments as an object."""
        called = FunctionCall(self.custom.name, {"input": self.custom.input}) if self.custom else self.function
        if not called:
            raise InferenceError('Each of the "tool_calls" needs a "function" with a "name".')
        arguments: Any = called.arguments or {}
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.loads(arguments)
        return without_nulls(id=self.id, type="function", function={"name": called.name, "arguments": arguments})


class ChatMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[EarlierCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def for_template(self) -> Message:
        role = _ROLES.get(self.role, self.role)
        if self.content is None and role not in ("assistant", "tool"):
            raise InferenceError(
                'Each of the "messages" needs a "content", unless it is the assistant\'s or a tool\'s.'
            )
        parts = (
            self.content if isinstance(self.content, list) else [ContentPart(text=self.content or self.refusal or "")]
        )
        message: Message = {"role": role, "content": [part.for_template() for part in parts]}
        if calls := self.tool_calls or (self.function_call and [EarlierCall(function=self.function_call)]):
            message["tool_calls"] = [call.for_template() for call in calls]
        if reasoning := self.reasoning or self.reasoning_content:
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        return message | without_nulls(tool_call_id=self.tool_call_id, name=self.name)


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "json"]
    json_schema: dict[str, Any] | None = None
    value: dict[str, Any] | None = None  # where Text Generation Inference's clients put the schema

    def grammar(self) -> Grammar | None:
        schema = (self.json_schema or {}).get("schema") if self.type == "json_schema" else self.value
        if self.type in ("json_schema", "json") and not isinstance(schema, dict):
            raise InferenceError(f'"response_format" must be {_FORMATS}.')
        return None if self.type == "text" else Grammar("json_object", schema)  # any object, if there is no schema


class StructuredOutputs(Body):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    disable_any_whitespace: Literal[True] | None = None  # which is what happens anyway

    def grammars(self) -> list[Grammar]:
        given: dict[Any, Any] = without_nulls(json=self.json, regex=self.regex, choice=self.choice)
        return [Grammar(*one) for one in given.items()] + ([Grammar("json_object")] if self.json_object else [])


class StreamOptions(Struct):
    include_usage: bool | None = None


class _Options(Body, kw_only=True):
    """A field with the name of one in `SamplingParams` is copied there."""

    model: str = ""
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: NonNegative | None = None
    seed: int | None = None
    stop: Stop = []  # noqa: RUF012
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: _Biases = {}  # noqa: RUF012
    response_format: Annotated[ResponseFormat, Meta(description=_FORMATS)] | None = None
    top_logprobs: Alternatives = 0
    # These are not OpenAI's, and its client sends them as `extra_body`.
    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    truncate: Count | None = None
    truncation: bool | str | None = None
    max_length: Count | None = None
    min_tokens: TokenId = 0
    ignore_eos: bool = False
    stop_token_ids: StopTokenIds = []  # noqa: RUF012
    include_stop_str_in_output: bool = False
    include_reasoning: bool = True
    bad_words: BadWords = []  # noqa: RUF012
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Drop the fields that change no answer."""
        if names := [name for name, usual in _UNSUPPORTED.items() if fields.get(name) not in (None, *usual)]:
            raise InferenceError(f'"{names[0]}" is not supported. Leave it out.')
        off = {name: value for name, value in _AT_MINUS_ONE.items() if fields.get(name) == -1}
        dropped = {*_UNSUPPORTED, *WITHOUT_EFFECT}
        return {name: value for name, value in (fields | off).items() if name not in dropped}

    def request(self, logprobs: int | None, default_length: int | None = None) -> GenerationRequest:
        """All of the request but its prompt."""
        given = {name: value for name, value in set_fields(self).items() if name in SamplingParams.__struct_fields__}
        if self.temperature == 0 or self.top_p == 0:
            given |= {"do_sample": False, "temperature": None, "top_p": None}
        elif (self.temperature or 1) < _MIN_TEMPERATURE:
            raise InferenceError(f'"temperature" must be 0, or at least {_MIN_TEMPERATURE}.')
        elif self.temperature or self.top_p:
            given = {"do_sample": True} | given
        length = self.max_new_tokens or self.max_completion_tokens or self.max_tokens or default_length
        if length and self.min_tokens > length:
            raise InferenceError(f'"min_tokens" is more than "max_tokens", which is {length}. Change one of them.')
        given |= {
            "max_new_tokens": length,
            "min_new_tokens": self.min_tokens or None,
            "seed": None if self.seed is None else self.seed % 2**64,  # it may be negative
            "presence_penalty": self.presence_penalty or None,
            "frequency_penalty": self.frequency_penalty or None,
            "sequence_bias": [([int(token)], bias) for token, bias in self.logit_bias.items()] or None,
            "grammar": self._grammar(),
        }
        return GenerationRequest(
            sampling=convert(given, SamplingParams),
            defaults=_DEFAULTS,
            stop=as_list(self.stop),
            stop_after=self.min_tokens,
            ignore_eos=self.ignore_eos or None,
            stop_token_ids=self.stop_token_ids or None,
            bad_words=self.bad_words or None,
            truncate=self.truncate,
            logprobs=logprobs,
            pipeline_options=without_nulls(truncation=self.truncation, max_length=self.max_length),
            stream=True,  # a whole answer is the stream, joined
            wants_deltas=True,
            include_stop=self.include_stop_str_in_output,
            fills_context=default_length is None,
        )

    def _grammar(self) -> Grammar | None:
        guided = StructuredOutputs(self.guided_json, self.guided_regex, self.guided_choice).grammars()
        given = [
            *guided,
            *self.structured_outputs.grammars(),
            *as_list(self.response_format and self.response_format.grammar()),
        ]
        if len(given) > 1:
            raise InferenceError("An answer can follow one schema, regex or list of choices. Leave out the others.")
        return given[0] if given else None


class ChatBody(_Options, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)] = []  # noqa: RUF012
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    reasoning_effort: Annotated[str, Meta(max_length=20)] | None = None
    chat_template_kwargs: TemplateVariables = {}  # noqa: RUF012
    tool_prompt: LongText | None = None
    continue_final_message: bool = False

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """vLLM wants to be told that a message which goes on needs no new turn."""
        is_implied = fields.get("continue_final_message") is True and fields.get("add_generation_prompt") is False
        return super().respell(fields | ({"add_generation_prompt": True} if is_implied else {}))


class CompletionBody(_Options, kw_only=True):
    prompt: Annotated[
        str | Annotated[list[str], Meta(min_length=1)],
        Meta(description="a text or a list of texts. Token ids would be of another tokenizer"),
    ]
    logprobs: Alternatives | bool = False

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A client that shares its options with chats may send an empty list of tools, which changes no answer."""
        if fields.get("tools"):
            raise InferenceError('"tools" go with messages. Send them to /v1/chat/completions.')
        unset = (name for name in ("chat_template_kwargs", "continue_final_message") if not fields.get(name))
        without_effect = ("tools", "parallel_tool_calls", *unset)
        return super().respell({name: value for name, value in fields.items() if name not in without_effect})


def read_chat(body: ChatBody, settings: Settings) -> Asked:
    if body.top_logprobs and not body.logprobs:
        raise InferenceError('"top_logprobs" needs "logprobs": true.')
    chat = [message.for_template() for message in body.messages]
    if all(part["type"] == "text" for message in chat for part in message["content"]):  # else processors want parts
        chat = [one | {"content": "".join(part["text"] for part in one["content"])} for one in chat]
    asked = _asked(body, [chat], body.request(body.top_logprobs if body.logprobs else None), settings)
    asked.tools = Tools.chosen(body.tools, body.tool_choice, allows_several=body.parallel_tool_calls)
    request = asked.request
    request.is_turn, request.tool_prompt = True, None if body.tool_choice == "none" else body.tool_prompt
    request.chat_template_kwargs = without_nulls(reasoning_effort=body.reasoning_effort) | body.chat_template_kwargs
    if body.continue_final_message and (chat[-1]["role"] != "assistant" or "tool_calls" in chat[-1]):
        raise InferenceError('"continue_final_message" needs the assistant\'s text as the last of the "messages".')
    if chat[-1]["role"] == "assistant":  # with which a pipeline would go on
        request.pipeline_options["continue_final_message"] = body.continue_final_message
    return asked


def read_completion(body: CompletionBody, settings: Settings) -> Asked:
    if body.top_logprobs:
        raise InferenceError('Leave out "top_logprobs". For a completion, "logprobs" is that number.')
    logprobs = None if body.logprobs is False else int(body.logprobs)
    return _asked(body, listed(body.prompt, settings), body.request(logprobs, _COMPLETION_TOKENS), settings)


def read_invocation(fields: dict[str, Any], query: str, settings: Settings, model: Description) -> Asked:
    """A chat call on /invocations, whose "parameters" are a pipeline's."""
    if not isinstance(parameters := fields.pop("parameters", None) or {}, dict):
        raise InferenceError('"parameters" must be an object such as {"max_new_tokens": 10}.')
    fields = {name: parameters.pop(name, None) for name in ("stop", "seed", "continue_final_message")} | fields
    asked = read_chat(convert(ChatBody.respell(fields), ChatBody), settings)
    if grammar := parameters.pop("grammar", None):  # which the tools are joined with
        asked.request.sampling.grammar = asked.request.sampling.grammar or convert(grammar, Grammar)
    asked.request.pipeline_options = parameters | asked.request.pipeline_options
    return asked


def _asked(body: _Options, prompts: list[Any], request: GenerationRequest, settings: Settings) -> Asked:
    Limit.BEAMS.check(body.n, settings)
    Limit.SEQUENCES.check(len(prompts) * body.n, settings)
    with_usage = bool(body.stream_options.include_usage)
    return Asked(body.model, list(map(pack, prompts)), body.n, request, body.stream, with_usage, body.include_reasoning)
