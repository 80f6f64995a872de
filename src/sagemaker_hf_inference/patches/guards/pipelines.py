"""Check a pipeline's call, such as a script's `model(data["inputs"], **data["parameters"])`."""

import functools
from typing import Any

from sagemaker_hf_inference.core.checks import check_parameters
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.patches.guards import caller
from sagemaker_hf_inference.patches.guards.paths import refuse_callers_paths
from sagemaker_hf_inference.tasks.parameters import lookup


def guard(module: Any) -> None:
    call = module.Pipeline.__call__

    @functools.wraps(call)
    def checked_call(pipeline: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if (current := caller.current) is None:
            return call(pipeline, inputs, *arguments, **keywords)
        with current.ending_stream(keywords.get("streamer")):
            return call(pipeline, inputs, *arguments, **_checked(pipeline, inputs, keywords, current))

    module.Pipeline.__call__ = checked_call


def _checked(pipeline: Any, inputs: Any, keywords: dict[str, Any], current: caller.Caller) -> dict[str, Any]:
    current.refuse_code(keywords)
    if keywords.get("long_text") and lookup.kinds_of(pipeline)[0]:  # which would pass over it
        raise InferenceError('This model\'s script calls a pipeline, which has no "long_text". Leave it out.')
    # An unknown name is the script's to judge: on its way to anything that runs code, it meets another guard.
    known = lookup.of_pipeline(pipeline)
    keywords = check_parameters(keywords, known, current.names, all_values=False, all_names=False)
    # Neither changes an answer, and the first starts processes.
    if keywords.get("num_workers") and current.names("num_workers"):
        del keywords["num_workers"]
    if (keywords.get("batch_size") or 0) > current.settings.batch_size and current.names("batch_size"):
        keywords["batch_size"] = current.settings.batch_size

    count = len(inputs) if isinstance(inputs, list) else 1
    current.budget.spend(Limit.INPUTS, count * lookup.count_labels(keywords))
    if lookup.opens_files(pipeline):
        refuse_callers_paths(inputs, current)
    return keywords
