"""A request to generate text, and the deltas of its answer. Every protocol fills the first and writes the second."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, structs

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.validation import convert, require_encodable

DELTAS = "application/x-deltas"  # the media type of deltas, one on each line

_MAX_INT = 2**31 - 1
_MAX_GRAMMAR_CHARACTERS = 100_000
_GRAMMAR_VALUES = {"json": (dict, "a JSON schema"), "regex": (str, "a text"), "choice": (list, "a list of texts")}

Count = Annotated[int, Meta(ge=1, le=_MAX_INT)]
TokenId = Annotated[int, Meta(ge=0, le=_MAX_INT)]
Phrase = Annotated[list[TokenId], Meta(min_length=1, max_length=100)]
TokenIds = Annotated[list[TokenId], Meta(max_length=10_000)]
NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
_StopText = Annotated[str, Meta(min_length=1, max_length=64)]
Stop = _StopText | Annotated[list[_StopText], Meta(max_length=16)]
StopTokenIds = Annotated[list[TokenId], Meta(max_length=100)]
_Word = Annotated[str, Meta(min_length=1, max_length=100)]
BadWords = Annotated[list[_Word], Meta(max_length=500)]
LongText = Annotated[str, Meta(max_length=100_000)]
_Plain = bool | Annotated[int, Meta(ge=-(10**6), le=10**6)] | float | LongText | None
_Variable = Annotated[
    _Plain | Annotated[list[_Plain], Meta(max_length=100)],
    Meta(description="a text, a number up to a million, true, false, or a list of up to 100 of those"),
]
TemplateVariables = Annotated[dict[str, _Variable], Meta(max_length=100)]
Message = dict[str, Any]  # as chat templates take it
FinishReason = Literal["eos_token", "stop_sequence", "length"]

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class Grammar(msgspec.Struct):
    """What an answer must match. TGI has three names for a JSON schema, and they all become "json"."""

    type: Literal["json", "json_schema", "json_object", "regex", "choice"]
    value: str | dict[str, Any] | list[str] | None = None

    def __post_init__(self) -> None:
        if self.type.startswith("json"):
            self.type, self.value = "json", self._schema()
        source = json.dumps(self.value, ensure_ascii=False, default=str)
        if len(source) > _MAX_GRAMMAR_CHARACTERS:
            raise InferenceError(f'A "grammar" or a JSON schema may have up to {_MAX_GRAMMAR_CHARACTERS} characters.')
        kind, wanted = _GRAMMAR_VALUES[self.type]
        if not isinstance(self.value, kind) or self.value == []:
            raise InferenceError(f'The value of a "{self.type}" grammar must be {wanted}.')
        require_encodable(source)

    def _schema(self) -> Any:
        schema: Any = self.value
        if isinstance(schema, str):
            with suppress(ValueError, RecursionError):
                schema = json.loads(schema)
        if self.type == "json_schema" and isinstance(schema, dict):
            return schema.get("schema", schema)
        return {"type": "object"} if self.type == "json_object" and schema is None else schema


class Thinking(msgspec.Struct, frozen=True):
    """The marks around a model's reasoning, as its tokens spell them. A grammar binds only what follows."""

    start: str
    end: str
    is_open: bool  # the prompt has written `start`. Otherwise the answer may begin with it


class GenerateOptions(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The options of transformers' `generate` that some other generator knows too. None leaves the model's default."""

    max_new_tokens: Count | None = None
    min_new_tokens: TokenId | None = None
    eos_token_id: TokenId | Phrase | None = None
    do_sample: bool | None = None
    temperature: NonNegative | None = None
    top_k: TokenId | None = None
    top_p: NonNegative | None = None
    min_p: NonNegative | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=1000)] | None = None
    sequence_bias: Annotated[list[tuple[Phrase, Annotated[float, Meta(le=1e6)]]], Meta(max_length=1000)] | None = None
    bad_words_ids: Annotated[list[Phrase], Meta(max_length=1000)] | None = None
    suppress_tokens: TokenIds | None = None
    begin_suppress_tokens: TokenIds | None = None
    forced_bos_token_id: TokenId | None = None
    forced_eos_token_id: TokenId | Phrase | None = None
    renormalize_logits: bool | None = None
    num_beams: Count | None = None
    length_penalty: Annotated[float, Meta(ge=-50, le=50)] | None = None
    early_stopping: bool | Literal["never"] | None = None


class SamplingParams(GenerateOptions, kw_only=True):
    """How each token is chosen. A generator lists the fields that it honours, and gets no request that sets another."""

    seed: Annotated[int, Meta(ge=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    grammar: Grammar | None = None

    def as_dict(self) -> dict[str, Any]:
        """The fields that are set, as JSON's plain values."""
        return json.loads(json.dumps(msgspec.to_builtins(self)))


class ToolChoice(msgspec.Struct):
    """Which calls to look for in an answer."""

    names: list[str]
    allows_several: bool = True


class ServerOptions(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The options that OpenAI's routes and /invocations take by the same name, and that no pipeline knows."""

    ignore_eos: bool | None = None
    stop_token_ids: StopTokenIds | None = None
    bad_words: BadWords | None = None
    chat_template_kwargs: TemplateVariables | None = None
    tool_prompt: LongText | None = None

    def own_options(self) -> dict[str, Any]:
        """Those that ask for something."""
        return {name: value for name in ServerOptions.__struct_fields__ if (value := getattr(self, name))}


class _Parameters(ServerOptions):
    """The parameters of /invocations and TGI that have a field in the request, beside the sampling."""

    stop: Stop | None = None
    stop_sequences: Stop | None = None
    stop_strings: Stop | None = None
    tools: list[dict[str, Any]] | None = None
    truncate: Count | None = None
    details: bool = False
    top_n_tokens: Alternatives = 0


class GenerationRequest(ServerOptions, kw_only=True, omit_defaults=True):
    """One prompt, and how to answer it."""

    prompt: str | list[Message] = ""
    sampling: SamplingParams = msgspec.field(default_factory=SamplingParams)
    defaults: GenerateOptions | None = None  # the protocol's, for what neither the request nor the model sets
    stop: list[str] = msgspec.field(default_factory=list)
    stop_after: int = 0  # how many tokens come before any stop text counts
    tools: list[dict[str, Any]] | None = None  # for the chat template
    truncate: int | None = None  # how many tokens to keep, from the end of a text
    logprobs: int | None = None  # None if they are not wanted, or else for how many alternatives too
    pipeline_options: dict[str, Any] = msgspec.field(default_factory=dict)  # as on /invocations. The task checks them
    stream: bool = False

    wants_deltas: bool = False  # rather than the pipeline's answer, or TGI's events
    is_turn: bool = False  # of a chat as OpenAI has it: any history is taken, and the answer has reasoning and calls
    include_stop: bool = True  # whether the text keeps the stop text that ended it
    tool_choice: ToolChoice | None = None
    fills_context: bool = False  # an answer with no length may, as OpenAI's clients expect

    @property
    def is_chat(self) -> bool:
        return self.is_turn or isinstance(self.prompt, list)

    @property
    def begun_answer(self) -> str | None:
        """The text of the last message, if the model is to go on with it."""
        if isinstance(self.prompt, str) or not self.prompt:
            return None
        last, goes_on = self.prompt[-1], self.pipeline_options.get("continue_final_message")
        return str(last["content"] or "") if goes_on or (goes_on is None and last["role"] == "assistant") else None

    def with_parameters(self, parameters: Mapping[str, Any]) -> "GenerationRequest":
        """The request with the "parameters" of /invocations in the fields that it has left unset."""
        given = {name: value for name, value in parameters.items() if value is not None}
        sampling = _taken(given, SamplingParams)
        own = _taken(given, _Parameters)
        stops = self.stop or own.stop, own.stop_sequences, own.stop_strings
        logprobs = own.top_n_tokens if own.details or own.top_n_tokens else None
        # A null for one of `generate`'s options is passed on, as it switches the pipeline's default off.
        nulls = {name: None for name in GenerateOptions.__struct_fields__ if parameters.get(name, 0) is None}
        return structs.replace(
            self,
            sampling=structs.replace(sampling, **set_fields(self.sampling)),
            stop=[text for one in stops for text in as_list(one)],
            tools=self.tools or own.tools,
            truncate=self.truncate or own.truncate,
            logprobs=logprobs if self.logprobs is None else self.logprobs,
            pipeline_options=nulls | given,
            **own.own_options() | self.own_options(),
        )

    def parameters(self) -> dict[str, Any]:
        """The request's "parameters", as a hook gets them."""
        own = {"stop": self.stop, "tools": self.tools, "truncate": self.truncate, "top_n_tokens": self.logprobs}
        own = {name: value for name, value in own.items() if value} | self.own_options()
        return self.pipeline_options | self.sampling.as_dict() | own


class Token(msgspec.Struct):
    """A generator gives the id and the log probabilities, and the output processor adds the text."""

    id: int
    logprob: float | None = None  # if it was asked for. A Neuron chip that draws the tokens gives none
    top: "list[Token]" = []  # the likeliest tokens at this step
    text: str = ""
    special: bool = False


class ToolCall(msgspec.Struct):
    """A call, or in a stream a piece of one: first its name, then its arguments bit by bit."""

    index: int
    name: str = ""
    arguments: str = ""  # as JSON


class Finish(msgspec.Struct, omit_defaults=True):
    reason: FinishReason
    prompt_tokens: int
    new_tokens: int
    reasoning_tokens: int = 0  # among the new ones


class Delta(msgspec.Struct, omit_defaults=True):
    """What some tokens add to an answer. A whole answer is its deltas, joined."""

    text: str = ""
    tokens: list[Token] = []  # if log probabilities are wanted
    tool_calls: list[ToolCall] = []
    finish: Finish | None = None  # the last delta has it
    reasoning: str = ""

    @staticmethod
    def joined(deltas: "Iterable[Delta]") -> "Delta":
        parts, calls = list(deltas), dict[int, ToolCall]()
        for piece in (call for one in parts for call in one.tool_calls):
            calls.setdefault(piece.index, ToolCall(piece.index, piece.name)).arguments += piece.arguments
        return Delta(
            "".join(one.text for one in parts),
            [token for one in parts for token in one.tokens],
            list(calls.values()),
            parts[-1].finish,
            "".join(one.reasoning for one in parts),
        )

    def is_empty(self) -> bool:
        return not (self.text or self.reasoning or self.tool_calls or self.tokens or self.finish)


def pack(request: Any) -> bytes:
    """A request, or a prompt, as it travels to a worker. Only Python's own JSON holds every number that was read."""
    try:
        require_encodable(text := json.dumps(request, ensure_ascii=False, default=msgspec.to_builtins))
    except RecursionError:
        raise InferenceError("The call is nested too deeply. Simplify it.") from None
    return text.encode()


def write_delta(delta: Delta) -> bytes:
    return msgspec.json.encode(delta) + b"\n"


read_deltas = msgspec.json.Decoder(Delta).decode_lines


def set_fields(options: msgspec.Struct) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(options).items() if value is not None}


def as_list(value: Any) -> list[Any]:
    """The values of an option that takes one or a list."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def as_plain(value: Any) -> Any:
    """A script may give a tensor, a tuple or a range where a list or a number is usual."""
    if isinstance(value, list | tuple | range | set):
        return list(map(as_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _taken(parameters: dict[str, Any], kind: type[_Struct]) -> _Struct:
    """Remove the parameters that a struct has fields for, and check them."""
    mine = {name: as_plain(parameters.pop(name)) for name in kind.__struct_fields__ if name in parameters}
    return convert(mine, kind, noun="parameter")
