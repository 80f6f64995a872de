"""The types that parameters are declared with, and the structs that many tasks share.

No parameter that a caller may give names code, a template or a file.
"""

import string
from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta

from sagemaker_hf_inference.tasks.parameters import CALLERS_ONLY, NEVER_NULL, each, struct

MAX_INT32 = 2**31 - 1  # native code takes no more


def whole(lowest: int = 1, highest: int = MAX_INT32) -> Any:
    return Annotated[int, Meta(ge=lowest, le=highest)]


def number(lowest: float | None = 0, highest: float = 1e6) -> Any:
    return Annotated[float, Meta(ge=lowest, le=highest)]


def text(longest: int = 100_000, shortest: int | None = None) -> Any:
    return Annotated[str, Meta(min_length=shortest, max_length=longest)]


def list_of(item: Any, longest: int, shortest: int | None = None) -> Any:
    return Annotated[list[item], Meta(min_length=shortest, max_length=longest)]


def pair(first: Any, second: Any) -> Any:
    """Not for a union with a bounded type, which crashes msgspec 0.23."""
    return tuple[first, second]


def matching(pattern: str, words: str) -> Any:
    # Python's $ would let a newline pass.
    return Annotated[str, Meta(max_length=200, pattern=rf"^(?:{pattern})$(?!\n)", description=words)]


def any_case(*choices: str) -> Any:
    kind = Annotated[str, Meta(extra_json_schema={"enum": list(choices)})]
    return where(kind, lambda value: value.lower() in choices, f"one of {', '.join(choices)}")


def where(kind: Any, holds: Callable[[Any], bool], words: str) -> Any:
    """A field's whole type, with a condition that msgspec cannot state."""
    return Annotated[kind, Meta(description=words), holds]


def for_callers(kind: Any) -> Any:
    """Other values work too, but only a script or an operator is trusted with them."""
    return Annotated[kind, CALLERS_ONLY]


def never_null(kind: Any) -> Any:
    """A null is left out, as the library would take it for a value, and fail."""
    return Annotated[kind, NEVER_NULL]


def _is_label_format(value: str) -> bool:
    """Whether `value.format(label)` only inserts the label. A format can also read attributes, or pad to gigabytes."""
    try:
        fields = [part[1:] for part in string.Formatter().parse(value) if part[1] is not None]
    except ValueError:
        return False
    return fields == [("", "", None)] or (0 < len(fields) <= 10 and set(fields) == {("0", "", None)})


FRACTION, NAME, SIDE = number(0, 1), text(100), Literal["left", "right"]
SCALAR = bool | number(-1e6) | text()
SEED = where(int, lambda value: 0 <= value < 2**64, f"a whole number from 0 to {2**64 - 1}")
TRUNCATION: Any = bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"]
PADDING = bool | Literal["longest", "max_length", "do_not_pad"]
LABEL_FORMAT = where(text(1000), _is_label_format, "a text with {} where the label goes, and no other braces")

COMMON = struct(batch_size=whole(), num_workers=whole(0))
# Clients of Hugging Face's hosted API send these, which mean nothing here.
HOSTED_API = struct(wait_for_model=bool, use_cache=bool)
SCORING = struct(top_k=whole(), function_to_apply=any_case("sigmoid", "softmax", "none"))
LENGTH = struct(truncation=TRUNCATION, max_length=whole(2))
FITTING = struct(LENGTH, padding=PADDING)
TOKENIZE = struct(
    FITTING,
    **each("add_special_tokens split_special_tokens verbose return_length", never_null(bool)),
    **each("return_token_type_ids return_attention_mask return_special_tokens_mask return_offsets_mapping", bool),
    return_overflowing_tokens=bool,
    padding_side=SIDE,
    pad_to_multiple_of=whole(1, 1024),
    stride=whole(0, 512),
)
QUESTIONS = struct(
    HOSTED_API,
    FITTING,
    **each("top_k topk", whole(1, 1000)),
    **each("max_answer_len max_question_len", whole()),
    **each("handle_impossible_answer align_to_words", bool),
    doc_stride=whole(0),
    max_seq_len=whole(8),
)
