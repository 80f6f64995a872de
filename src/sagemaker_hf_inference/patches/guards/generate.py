"""Check a call of a model's `generate`: that it loads no code, and what it would cost, before any of the work."""

import functools
import inspect
from typing import Any

from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.generation.generate import is_direct, listener, setting
from sagemaker_hf_inference.generation.limits import CheckedCall, shape_of, text_input, without_callers_cache
from sagemaker_hf_inference.patches.engines.generate import meter
from sagemaker_hf_inference.patches.registry import by_name, calls_namesake, edits, wrap_overrides, wraps
from sagemaker_hf_inference.tasks import caller
from sagemaker_hf_inference.tasks.generate_parameters import GENERATE
from sagemaker_hf_inference.tasks.kinds import number, text
from sagemaker_hf_inference.tasks.parameters import Fields, check_parameters, fields_of, struct


@wraps("transformers.generation_utils:GenerationMixin.generate", guard=True, releases="<4.25")
@wraps("transformers.generation_tf_utils:TFGenerationMixin.generate", guard=True, releases="<4.25")
@wraps("transformers.generation.tf_utils:TFGenerationMixin.generate", guard=True, releases=">=4.25,<5")
@wraps("transformers.generation.utils:GenerationMixin.generate", guard=True, releases=">=4.25")
def check_generate(generate: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Refuses options that run code, checks a caller's other options, and limits the tokens that are generated."""
    if (current := caller.current) is None or is_direct.get():
        return generate(model, *arguments, **keywords)
    keywords = by_name(generate, arguments, keywords)
    with current.ending_stream(keywords.get("streamer")):
        current.refuse_code(keywords)
        keywords = check_parameters(keywords, _options_of(model.__class__), current.names, all_values=False)
        call, heard_by = CheckedCall(model, keywords, current.budget, current.names), listener.get()
        fills_context = bool(heard_by and heard_by.request.fills_context)
        with call.running(current.usage, fills_context=fills_context), setting(meter, call.usage):
            call.output = generate(model, **call.kwargs)
        return call.output


@edits("transformers.modeling_tf_utils:TFPreTrainedModel", guard=True, releases="<5")
@edits("transformers.modeling_utils:PreTrainedModel", guard=True)
def guard_own_generate(base: type) -> None:
    """Refuses code and limits the tokens for models that have their own `generate`, such as MusicGen."""
    wrap_overrides(base, "generate", _check_own_generate)


@wraps("transformers.modeling_utils:PreTrainedModel.from_pretrained", guard=True, releases=">=4.52")
def guard_custom_generate(load: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Refuses code and limits the tokens for a model whose folder brings a `custom_generate`."""
    loaded = load(*arguments, **keywords)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if custom := getattr(vars(model).get("generate"), "func", None):  # a partial, which gives it the model by name

        def call(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return custom(*arguments, model=model, **keywords)

        model.generate = functools.partial(_check_own_generate, call, model)
    return loaded


def _check_own_generate(generate: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if (current := caller.current) is None:
        return generate(model, *arguments, **keywords)
    with current.ending_stream(keywords.get("streamer")):
        given = by_name(generate, arguments, keywords)
        current.refuse_code(given)
        if not _calls_base(generate, model):  # else the call that does the work is checked
            # It may have options of any kind.
            keywords = check_parameters(keywords, fields_of(GENERATE), current.names, all_values=False, all_names=False)
            keywords = without_callers_cache(keywords, current.names)
            _spend_on_own_loop(model, given | keywords, current)
        return generate(model, *arguments, **keywords)


def _calls_base(generate: Any, model: Any) -> bool:
    """Whether an own `generate` calls another, by itself or through one of the model's methods, as Whisper's does."""
    helpers = (getattr(type(model), name, None) for name in inspect.unwrap(generate).__code__.co_names)
    names = (inspect.unwrap(helper).__code__.co_names for helper in helpers if inspect.isfunction(helper))
    return calls_namesake(generate) or any("generate" in one for one in names)


def _spend_on_own_loop(model: Any, given: dict[str, Any], current: caller.Caller) -> None:
    """Charge all the tokens that are asked for, as the output may be sound or anything else."""
    defaults = given.get("generation_config") or getattr(model, "generation_config", None)

    def option(name: str) -> int:
        return given.get(name) or getattr(defaults, name, None) or 0

    beams = max(option("num_beams"), option("num_return_sequences"), 1)
    sequences = beams * shape_of(text_input(given))[0]
    Limit.BEAMS.check(beams, current.settings)
    current.budget.spend(Limit.SEQUENCES, sequences)
    current.budget.spend(Limit.GENERATED_TOKENS, sequences * (option("max_new_tokens") or option("max_length")))


@functools.cache
def _options_of(model_class: Any) -> Fields:
    """Those of `generate`, and one kind of model's own, which are switches and names, and load nothing."""
    methods = (getattr(model_class, name, None) for name in ("forward", "prepare_inputs_for_generation"))
    names = {name for method in filter(None, methods) for name in inspect.signature(method).parameters}
    own = dict.fromkeys(names - {"self", "kwargs"}, bool | number(-1000, 1000) | text(100))
    return fields_of(struct(struct(**own), GENERATE))
