"""Options that stand outside "parameters", or have Text Embeddings Inference's names. None may be passed over."""

import difflib
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.validation import warn_of_unknown
from sagemaker_hf_inference.tasks.base import Task, each_input
from sagemaker_hf_inference.tasks.kinds import any_case
from sagemaker_hf_inference.tasks.parameters import require

# Each option that a task may lack, with the value that asks for nothing.
_NEUTRAL = {
    **dict.fromkeys(["truncate", "normalize", "raw_scores", "return_text", "return_documents"], False),
    **dict.fromkeys(["truncation", "long_text", "prompt_name", "dimensions", "top_n"]),
    "truncation_direction": "right",
    "encoding_format": "float",
}
_RENAMED = {"truncate": "truncation", "return_text": "return_documents", "top_n": "top_k"}
_MAX_COMPARED = 10  # comparing names is slow, and a caller chooses how many there are
_DIRECTION = any_case("left", "right")


def with_options_gathered(data: Any, task: Task) -> Any:
    """A request with all its options in "parameters", where they are checked. Those that were there already win.

    Any other field is the caller's own data, such as an id, and is only named in the log.
    """
    if not isinstance(data, dict) or not isinstance(data.get("parameters"), dict | None):
        return data
    if task.known_parameters is None:
        return _refusing_loose_options(data) if "inputs" in data else data
    names, data = option_names(task) - set(task.input_fields), dict(data)
    _refuse_misspelt_parameters(data)
    loose = {}
    if "inputs" in data or _is_input(data, task):
        loose = {name: data.pop(name) for name in list(data) if name in names}
    if _is_input(inputs := data.get("inputs"), task):
        loose |= {name: value for name, value in inputs.items() if name in names}
        data["inputs"] = {name: value for name, value in inputs.items() if name not in names}
    _check_other_fields(data, names, task)
    return data | {"parameters": _translated(loose, task) | _translated(data.get("parameters") or {}, task)}


def option_names(task: Task) -> set[str]:
    """The names that a task must follow or refuse, wherever they stand."""
    return {*(task.known_parameters or ()), *_NEUTRAL}


def _refusing_loose_options(data: dict[str, Any]) -> dict[str, Any]:
    """For a script's own model, which gets only "inputs" and "parameters", and whose options we do not know."""
    _refuse_misspelt_parameters(data)
    if asked := [name for name in _NEUTRAL if not _is_neutral(name, data.get(name))]:
        raise InferenceError(f'This model is not given "{asked[0]}". Leave it out, or move it to "parameters".')
    return data


def _is_neutral(name: str, value: Any) -> bool:
    return (value.lower() if isinstance(value, str) else value) in (None, _NEUTRAL[name])


def _is_input(value: Any, task: Task) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(task.input_fields)


def _refuse_misspelt_parameters(data: dict[str, Any]) -> None:
    objects = [name for name, value in data.items() if isinstance(value, dict) and name not in ("inputs", "parameters")]
    for name in objects[:_MAX_COMPARED]:
        if data[name] and difflib.get_close_matches(name[:20].lower(), ["parameters"], 1, 0.7):
            raise InferenceError(f"There is no field {name[:30]!r} here. Correct it to 'parameters'.")


def _check_other_fields(data: dict[str, Any], options: set[str], task: Task) -> None:
    if "inputs" in data:
        warn_of_unknown(data, ("inputs", "parameters", "stream", *task.request_fields), "In a request, the field")
    for one in each_input(data.get("inputs", data)):
        if _is_input(one, task):
            if own := options.intersection(one):
                raise InferenceError(f'"{min(own)}" cannot differ by input. Move it to "parameters".')
            warn_of_unknown(one, (*task.input_fields, "parameters", "stream"), "In an input, the field")


def _translated(options: dict[str, Any], task: Task) -> dict[str, Any]:
    """The options under the task's own names. One that it cannot follow keeps its name, and so is refused."""
    known, translated = task.known_parameters or {}, dict[str, Any]()
    for name, value in options.items():
        if name in known or name not in _NEUTRAL:
            translated[name] = value
        elif value is None:
            continue
        elif _RENAMED.get(name, "") in known:
            require(name, value, known[_RENAMED[name]].kind)
            translated.setdefault(_RENAMED[name], value)
        elif name == "raw_scores" and task.scaling:
            require(name, value, bool)
            translated.setdefault("function_to_apply", "none" if value else task.scaling)
        elif name == "truncation_direction" and "truncation_side" in known:
            require(name, value, _DIRECTION)
            translated |= {"truncation_side": "left"} if value.lower() == "left" else {}
        elif not _is_neutral(name, value):
            translated[name] = value
    return translated
