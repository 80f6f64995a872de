"""Check what reaches a pipeline, a tokenizer or a chat template, as in `model(inputs, **data["parameters"])`."""

import os
from collections.abc import Iterator
from typing import Any

from sagemaker_hf_inference.codecs import embedded
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.patches.registry import Scope, by_name, calls_namesake, edits, wrap, wrap_overrides, wraps
from sagemaker_hf_inference.tasks import caller
from sagemaker_hf_inference.tasks.base import NO_TRUNCATION, count_labels
from sagemaker_hf_inference.tasks.parameters import check_parameters
from sagemaker_hf_inference.tasks.spec import is_stock, parameters_of, spec_of
from sagemaker_hf_inference.tasks.text.long_texts import clip

_TOKENIZER = "transformers.tokenization_utils_base:PreTrainedTokenizerBase"
_MISTRAL_TOKENIZER = "transformers.tokenization_mistral_common:MistralCommonTokenizer"  # in 5 it is a subclass
_MAX_PATH_LENGTH = 4096
_PROSE = ("text", "question", "content", "role", "type")  # fields whose text is never opened
# With any of these the whole text shows in the result, or truncation depends on more than the text.
_NEED_WHOLE_TEXT = ("text_pair", "text_target", "return_overflowing_tokens", "is_split_into_words")
_MAX_PADDED_LENGTH = 2**17


@wraps("transformers.pipelines.base:Pipeline.__call__", guard=True)
def check_pipeline_call(call: Any, pipeline: Any, /, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
    """Checks the parameters and paths that a caller gives a pipeline, and counts its inputs."""
    if (current := caller.current) is None:
        return call(pipeline, inputs, *arguments, **keywords)
    with current.ending_stream(keywords.get("streamer")):
        return call(pipeline, inputs, *arguments, **_checked(pipeline, inputs, keywords, current))


def _checked(pipeline: Any, inputs: Any, keywords: dict[str, Any], current: caller.Caller) -> dict[str, Any]:
    current.refuse_code(keywords)
    if keywords.get("long_text") and is_stock(pipeline):  # which would pass over it
        raise InferenceError('This model\'s script calls a pipeline, which has no "long_text". Leave it out.')
    # An unknown name is the script's to judge: on its way to anything that runs code, it meets another guard.
    known = parameters_of(pipeline)
    keywords = check_parameters(keywords, known, current.names, all_values=False, all_names=False)
    # Neither changes an answer, and the first starts processes.
    if keywords.get("num_workers") and current.names("num_workers"):
        del keywords["num_workers"]
    if (keywords.get("batch_size") or 0) > current.settings.batch_size and current.names("batch_size"):
        keywords["batch_size"] = current.settings.batch_size

    count = len(inputs) if isinstance(inputs, list) else 1
    current.budget.spend(Limit.INPUTS, count * count_labels(keywords))
    if (spec := spec_of(pipeline)) and spec.task_class.takes_files:
        _refuse_callers_paths(inputs, current)
    return keywords


@wraps(f"{_TOKENIZER}.__call__", guard=True)
def check_tokenizer_call(call: Any, tokenizer: Any, /, text: Any = None, *arguments: Any, **options: Any) -> Any:
    """Limits the number and the length of the texts that are tokenized, and their padding."""
    if current := caller.current:
        _check_size(text, options, current.settings)
        if not arguments:
            text = _clipped(text, tokenizer, options, current.settings)
        Limit.TEXT_LENGTH.check(max(_lengths([text, *arguments[:1], options.get("text_pair")])), current.settings)
    return call(tokenizer, text, *arguments, **options)


@edits(_TOKENIZER, guard=True)
def guard_own_tokenizer_calls(base: type) -> None:
    """Limits the texts and the padding for tokenizers that have their own `__call__`, such as LayoutLM's."""
    wrap_overrides(base, "__call__", _check_own_tokenizer_call)


def _check_own_tokenizer_call(call: Any, tokenizer: Any, /, *arguments: Any, **options: Any) -> Any:
    if (current := caller.current) and not calls_namesake(call):  # the base class's guard first clips a long text
        given = by_name(call, arguments, options)
        _check_size(given.get("text", given.get("queries")), given, current.settings)  # a table's texts are queries
        Limit.TEXT_LENGTH.check(max(_lengths(given.values()), default=0), current.settings)
    return call(tokenizer, *arguments, **options)


def _check_size(texts: Any, options: dict[str, Any], settings: Settings) -> None:
    _check_padding(options)
    if isinstance(texts, list) and not options.get("is_split_into_words"):
        Limit.INPUTS.check(len(texts), settings)


def _clipped(text: Any, tokenizer: Any, options: dict[str, Any], settings: Settings) -> Any:
    """A text or a list of them, less what truncation is going to drop."""
    if options.get("truncation") in (None, *NO_TRUNCATION) or any(options.get(name) for name in _NEED_WHOLE_TEXT):
        return text
    if tokenizer.truncation_side == "left" and options.get("return_offsets_mapping"):
        return text
    tokens = options.get("max_length") or tokenizer.model_max_length
    if tokens > settings.max_text_length:  # such as the 1e30 of a tokenizer with no limit, which truncates nothing
        return text
    if isinstance(text, list):
        return [clip(one, tokens, tokenizer, settings) if isinstance(one, str) else one for one in text]
    return clip(text, tokens, tokenizer, settings) if isinstance(text, str) else text


def _lengths(texts: Any) -> Iterator[int]:
    for text in texts:
        if isinstance(text, list | tuple):
            yield from _lengths(text)
        else:
            yield len(text) if isinstance(text, str) else 0


@wraps(f"{_TOKENIZER}.apply_chat_template", guard=True, releases=">=4.34")
def check_chat_template(apply: Any, tokenizer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Refuses a chat template that comes from the request."""
    _refuse_callers_template(tokenizer, by_name(apply, arguments, keywords))
    return apply(tokenizer, *arguments, **keywords)


@edits(_TOKENIZER, guard=True)
def guard_own_chat_templates(base: type) -> None:
    """Refuses a request's template, paths and URLs for tokenizers with their own `apply_chat_template`."""
    wrap_overrides(base, "apply_chat_template", _check_own_chat_template)


@edits(_MISTRAL_TOKENIZER, guard=True, releases=">=4.54,<5")
def guard_mistral_tokenizer(tokenizer_class: type) -> None:
    """Gives mistral-common's tokenizer the guards of the others."""
    wrap(tokenizer_class, "__call__", _check_own_tokenizer_call)
    wrap(tokenizer_class, "apply_chat_template", _check_own_chat_template)


def _check_own_chat_template(apply: Any, tokenizer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    given = by_name(apply, arguments, keywords)
    _refuse_callers_template(tokenizer, given)
    if caller.current:  # mistral-common pads by itself, and opens the pictures and sounds in a chat
        _check_padding(given)
        _refuse_callers_paths(list(_content_parts(list(given.values()))), caller.current)
    return apply(tokenizer, *arguments, **keywords)


@edits("transformers.processing_utils:ProcessorMixin", guard=True, releases=">=4.42")
def guard_processors(base: type) -> None:
    """Refuses a request's template, paths and URLs in every processor's `apply_chat_template`."""

    def check(apply: Any, processor: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _refuse_callers_template(processor, by_name(apply, arguments, keywords))
        if caller.current:
            _refuse_callers_paths([*arguments[:1], keywords.get("conversation")], caller.current)
        return apply(processor, *arguments, **keywords)

    wrap(base, "apply_chat_template", check)
    wrap_overrides(base, "apply_chat_template", check)


def _refuse_callers_template(owner: Any, given: dict[str, Any]) -> None:
    template = given.get("chat_template")
    if template is not None and caller.current and caller.current.names("chat_template"):
        own = getattr(owner, "chat_template", None)
        if template not in ([*own, *own.values()] if isinstance(own, dict) else [own]):
            raise InferenceError('A request cannot bring its own "chat_template". Leave it out.')


@wraps(
    *(f"sentence_transformers.base.modality:is_{kind}_url_or_path" for kind in ("image", "video", "audio")),
    guard=True,
    releases=">=5.4",
    scope=Scope.ON_DEMAND,  # a script's own model may be meant to open files
)
def keep_texts_as_texts(*arguments: Any, **keywords: Any) -> bool:
    """Keeps a default model from opening a text that looks like the path or URL of a picture, a video or a sound."""
    return False


def _refuse_callers_paths(inputs: Any, current: caller.Caller) -> None:
    """Refuse a path, or a URL on a host that is not listed. Those that the script chose itself pass."""
    for text in _paths_in(inputs):
        if embedded.is_url(text):
            if current.sent(text):
                embedded.require_listed(text, current.settings)
        elif len(text) < _MAX_PATH_LENGTH and ("://" in text or os.path.exists(text)) and current.sent(text):
            raise InferenceError("Paths are never opened. Send the file's bytes, in base64 if inside JSON.")


def _paths_in(value: Any) -> Iterator[str]:
    """Each text among a pipeline's inputs, or a chat's parts, that might be opened."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            if name != "candidate_labels" and (name not in _PROSE or isinstance(item, list)):
                yield from _paths_in(item)
    elif isinstance(items := getattr(value, "messages", value), list | tuple):  # a chat comes wrapped
        for item in items:
            yield from _paths_in(item)


def _content_parts(chats: Any) -> Iterator[Any]:
    """The parts of messages that have a list of them. A URL in a tool call or in a text is never opened."""
    if isinstance(chats, list | tuple):
        for chat in chats:
            yield from _content_parts(chat)
    elif isinstance(chats, dict) and isinstance(chats.get("content"), list):
        yield from chats["content"]


def _check_padding(options: dict[str, Any]) -> None:
    """Refuse a tokenizer's options that pad until the memory is full. Without padding, any "max_length" is harmless."""
    lengths = [options.get("pad_to_multiple_of"), options.get("padding") == "max_length" and options.get("max_length")]
    if any(isinstance(length, int) and length > _MAX_PADDED_LENGTH for length in lengths):
        raise InferenceError(f'Texts are padded to {_MAX_PADDED_LENGTH} tokens at most. Lower "max_length".')
