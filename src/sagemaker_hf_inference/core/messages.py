"""What travels between the front and the handler."""

import json
from enum import Enum
from typing import Any, Literal

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.schemas import TaskSchema

ADAPTER_HEADER, ALIAS_HEADER = "x-amzn-sagemaker-adapter-identifier", "x-amzn-sagemaker-adapter-alias"
ADAPTER_FIELD = "adapter_id"
MAX_MESSAGE_LENGTH = 2000
STREAM_BUFFER_BYTES = 2**20  # a worker makes no more of a stream while this much is unread
_PIECE_OVERHEAD = 256

_ERROR_TYPES = {
    401: "UnauthorizedException",
    404: "ResourceNotFoundException",
    405: "MethodNotAllowedException",
    406: "NotAcceptableException",
    408: "RequestTimeoutException",
    409: "ConflictStatusException",
    413: "PayloadTooLargeException",
    415: "UnsupportedMediaTypeException",
    431: "HeadersTooLargeException",
    503: "ServiceUnavailableException",
    504: "TimeoutException",
    507: "OutOfMemoryException",
}


class AdapterSource(msgspec.Struct, frozen=True, weakref=True):
    """The files of an adapter that requests choose by name."""

    name: str
    folder: str
    origin: str  # as the user gave it
    size: int  # of its weights' file
    is_pinned: bool = False


AdapterChanges = dict[str, AdapterSource | None]  # those added while the server runs, and None for those removed


class AdapterTable(msgspec.Struct, frozen=True, weakref=True):
    """A model's `AdapterChanges` as they once were. The front keeps their files for as long as a request has this."""

    number: int = 0
    file: str | None = None


class AdapterCheck(msgspec.Struct):
    """The body of a request that asks whether an adapter fits."""

    source: AdapterSource
    preload: bool = True


class Request(msgspec.Struct):
    id: str
    body: bytes
    headers: dict[str, str] = {}  # names in lower case
    parts: int = 1  # how many requests like this one a protocol has made of one call
    wants_whole: bool = False  # a streamed answer is then collected in the worker
    is_generation: bool = False  # the body is a packed `GenerationRequest`
    query: str = ""  # of the URL, which may hold the parameters for a body that cannot
    only_tokenizes: bool = False  # no hook and no model then sees it
    checks_adapter: bool = False  # the body is an `AdapterCheck`, and the answer `AdapterFacts`
    is_row: bool = False  # of a data set, whose output has each row's error
    adapters: AdapterTable | None = None  # as of its arrival


class GenerationUsage(msgspec.Struct):
    """What a request's calls of `generate` have read and written."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    first_token_at: float | None = None  # on the monotonic clock, which all processes of a machine share
    first_token_seconds: float | None = None  # from the request's arrival, as the front works it out
    gaps: int = 0  # between one token and the next, as far as they were timed
    gap_seconds: float = 0
    has_sampled: bool = False  # whether any token was drawn at random, which `check` must know

    def add(self, other: "GenerationUsage") -> None:
        self.prompt_tokens += other.prompt_tokens
        self.new_tokens += other.new_tokens
        self.first_token_at = min(filter(None, [self.first_token_at, other.first_token_at]), default=None)
        self.gaps += other.gaps
        self.gap_seconds += other.gap_seconds


class EngineUse(msgspec.Struct, frozen=True):
    """What runs a call of a model."""

    name: str | None  # none if nothing calls the model
    precision: str | None
    note: str | None = None  # why that is not the engine that the model was given

    def __str__(self) -> str:
        engine = f"{self.name}, {self.precision}" if self.name else "no engine"
        return f"{engine}, as {self.note}" if self.note else engine


class FoundModel(msgspec.Struct):
    """One of a script's models."""

    name: str
    engines: list[EngineUse]  # several if its parts differ

    def __str__(self) -> str:
        return f"{self.name}: {'; '.join(map(str, self.engines))}"


class AdapterFacts(msgspec.Struct):
    rank: int  # the highest
    labels: int | None
    memory_bytes: int
    engine: str

    def __str__(self) -> str:
        return f"rank {self.rank}, " + (f"{self.labels} labels, " if self.labels else "") + f"on {self.engine}"


class Sharing(str, Enum):
    """How requests share a worker's calls of the model."""

    ALONE = "alone"  # each has its own
    BATCHED = "batched"  # one prediction answers several
    OVERLAPPED = "overlapped"  # their hooks run in fibers, and the calls that those make are batched
    CONCURRENT = "concurrent"  # each has its own, but others go on while its hooks await


class Mode(msgspec.Struct, frozen=True):
    """How a worker schedules its requests, and why. `handler/mode.py` decides it."""

    sharing: Sharing
    reason: str
    # What has the worker to itself, as the script could otherwise mix two requests up.
    exclusive: Literal["request", "stream"] | None = None
    generates: bool = False  # whether requests of any size join a generator's running batch
    advice: str = ""  # on getting a script batched
    awaits: bool = False  # whether other requests go on while an async hook waits

    @property
    def batches(self) -> bool:
        return self.sharing in (Sharing.BATCHED, Sharing.OVERLAPPED)

    @property
    def overlaps(self) -> bool:
        return self.sharing is Sharing.OVERLAPPED

    def __str__(self) -> str:
        return f"{self.sharing.value}, as {self.reason}. {self.advice}".rstrip()


class Running(msgspec.Struct):
    """How a worker runs now, which a script can make differ from how it was loaded."""

    engines: list[EngineUse] = []  # of the latest request that called a model, if a script can reach that
    mode: Mode | None = None  # if the worker has had to change it
    models: list[FoundModel] | None = None  # if they are no longer those of the load


class Usage(msgspec.Struct):
    """What answering took, for the front's metrics."""

    seconds: dict[str, float] = {}  # by step
    spans: dict[str, tuple[float, float]] = {}  # when each step first began and last ended, on the monotonic clock
    exceptions: list[tuple[str, str]] = []  # that the script has raised: the hook, and the exception's type
    truncated: int = 0  # texts truncated to the model's limit
    truncated_inputs: list[int] = []  # which, by their place in the request
    tokens: int = 0  # read by an encoder
    spent: dict[str, float] = {}  # of the request's budget
    generation: GenerationUsage = msgspec.field(default_factory=GenerationUsage)
    running: Running | None = None
    adapters: list[str] = []  # that the request chose
    adapter_loads: int = 0  # from disk, since the worker's last answer


class Response(msgspec.Struct):
    status: int
    body: bytes
    headers: dict[str, str] = {}  # names in lower case
    usage: Usage = msgspec.field(default_factory=Usage)


class ModelFacts(msgspec.Struct):
    """What the front, which imports no framework, must know of a loaded model. None is unknown."""

    engine: EngineUse = EngineUse(None, None)  # as of the load
    max_tokens: int | None = None  # that it reads at once
    labels: int | None = None
    activation: str | None = None  # sigmoid or softmax, whichever makes a classifier's logits scores from 0 to 1
    vectors: Literal["dense", "sparse", "multi-vector"] | None = None  # the kind of an embedding model
    has_tokenizer: bool = False
    has_chat_template: bool = False
    mask_token: str | None = None
    needs_prefix: bool = False  # to tell it its task, as T5 does
    medium: str | None = None  # image, audio or video, if that is what "inputs" is
    parameters: dict[str, Any] | None = None  # the JSON Schema of each that the task checks
    schema: TaskSchema = msgspec.field(default_factory=lambda: TaskSchema(example="Some text."))


class PatchStatus(msgspec.Struct):
    """One of our changes to another library, as a worker has it."""

    target: str
    reason: str
    releases: str
    guard: bool
    state: str


class Description(msgspec.Struct):
    """How a loaded model is served."""

    script: str | None
    steps: dict[str, str]  # whose function runs each step
    task: str | None
    engine: str | None  # in words, with all that a script has
    mode: Mode
    streams: bool = False  # whether tokens can be streamed, through any hook in their way
    tensors: dict[str, dict[str, int]] = {}  # for token ids: the inputs and outputs, with the rank of each
    takes_requests: bool = False  # whether a `GenerationRequest` reaches the task as it is, past no hook
    takes_chat_calls: bool = False  # whether an OpenAI body on /invocations is ours to read, and not a hook's
    takes_adapters: bool = False
    facts: ModelFacts = msgspec.field(default_factory=ModelFacts)
    patches: list[PatchStatus] = []
    models: list[FoundModel] = []  # the script's own, as of the load
    adapters: dict[str, AdapterFacts] = {}  # only `check` asks for these

    def uses_defaults(self, *steps: str) -> bool:
        return all(self.steps[step] == "default" for step in steps)


def piece_size(piece: bytes) -> int:
    """What a piece counts against its stream's buffer. Even an empty one takes memory."""
    return _PIECE_OVERHEAD + len(piece)


# What a worker says about one request. The last event for each is an `Answered` or an `Ended`.


class Answered(msgspec.Struct, tag=True):
    number: int
    response: Response


class Started(msgspec.Struct, tag=True):
    """The status and headers of an answer whose body follows in pieces."""

    number: int
    head: Response


class Streamed(msgspec.Struct, tag=True):
    number: int
    piece: bytes


class Ended(msgspec.Struct, tag=True):
    """A stream is over, or a cancelled request has been dropped."""

    number: int
    error: str | None = None
    usage: Usage | None = None  # of all of a stream
    status: int = 500  # of the error, for a protocol that joins the stream and so has sent no status yet


Event = Answered | Started | Streamed | Ended


def error_response(error: InferenceError, usage: Usage | None = None) -> Response:
    fallback = "BadRequestException" if error.status < 500 else "InternalServerException"
    message = error.message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    body = {"code": error.status, "type": _ERROR_TYPES.get(error.status, fallback), "message": message}
    headers = {"content-type": "application/json"}
    if error.status == 503:
        headers["retry-after"] = "1"
    return Response(error.status, msgspec.json.encode(body), headers, usage or Usage())


def value_in(body: bytes) -> Any:
    """An answer's JSON value, or else its text, as a hook may answer anything."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def message_in(body: bytes) -> str:
    """The message in an error's body, which a hook may have written itself."""
    try:
        return str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")


def refusal(status: int, body: bytes) -> InferenceError:
    """For a client: the error in a server's answer."""
    return InferenceError(f"{message_in(body)} (status {status})", status)
