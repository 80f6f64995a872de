"""For `optimize`: make the stand-ins for a loaded model's pipeline, and see that a task answers the same with them."""

import copy
import inspect
import json
import logging
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.coroutines import run_until_complete
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, CompileError, Engine, first_line, length_of
from sagemaker_hf_inference.engines.checking.samples import built_in_texts
from sagemaker_hf_inference.engines.lookups import position_table
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.stock import OUR_PACKAGE, is_stock
from sagemaker_hf_inference.handler import acceleration
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.models.adapter import Adapter
from sagemaker_hf_inference.models.files import read_settings
from sagemaker_hf_inference.models.sentence_layout import Layout
from sagemaker_hf_inference.tasks import catalogue
from sagemaker_hf_inference.tasks.base import Prediction
from sagemaker_hf_inference.tasks.spec import Source
from sagemaker_hf_inference.tasks.standalone.record import PIPELINES, Parts
from sagemaker_hf_inference.tasks.standalone.tokenizer import TokenizerFacts
from sagemaker_hf_inference.tasks.text.base import TextTask
from sagemaker_hf_inference.tasks.text.causal_ranking import TemplateClassifier
from sagemaker_hf_inference.tasks.text.multi_vector import MultiVectorEmbeddings
from sagemaker_hf_inference.tools.engine_benchmarks import benchmark_all
from sagemaker_hf_inference.tools.optimize import Benchmark

_COMPUTED = ("num_labels", "vocab_size", "max_position_embeddings", "id2label", "label2id", "problem_type")
# A tokenizer's class that has its own of these does work in Python, which the stand-in would leave out.
_METHODS = (
    *("__call__", "_call_one", "encode_plus", "_encode_plus", "_batch_encode_plus", "_switch_to_input_mode"),
    *("decode", "_decode", "convert_ids_to_tokens", "convert_tokens_to_string", "clean_up_tokenization"),
    *("num_special_tokens_to_add", "set_truncation_and_padding", "_convert_encoding"),
)
# All that is named by a method which only refuses words without a space before them, as RoBERTa's in transformers 4.
_ONLY_REFUSING = {"get", "add_prefix_space", "__class__", "__name__", "super", "_encode_plus", "_batch_encode_plus"}
_ODD_TEXT = "  Ünï ﬁne e\u0301 \u200b世界 🙂\tIt 's n't  ' ok , $3.50 …\r\nNew-York's U.S.A. ☃\x00 "
_PARAMETERS: list[dict[str, Any]] = [
    {},
    {"truncation": True},
    {"truncation": True, "max_length": 12, "truncation_side": "left"},
    {"truncation": "only_second", "max_length": 40, "add_special_tokens": False, "split_special_tokens": True},
    {"long_text": "mean"},
    {"top_k": 2},
    {"top_k": None, "function_to_apply": "sigmoid"},
    {"return_all_scores": True, "function_to_apply": "none"},
    {"multi_label": True},
    {"targets": ["the", "unheard-of", " day"], "top_k": 2},
    {"ignore_labels": [], "stride": 3},
    *({"aggregation_strategy": name} for name in ("simple", "first", "average", "max")),
    {"is_split_into_words": True, "aggregation_strategy": "first"},
    {"top_k": 3, "handle_impossible_answer": True, "align_to_words": False, "max_seq_len": 48, "doc_stride": 8},
]
_MAX_LONG_TOKENS = 1024
_ROW_STEP = 61  # between the starts of two tokens' made-up outputs
_ROUNDING = 1e-5


def benchmark_and_check(service: HandlerService) -> tuple[list[Benchmark], tuple[Parts, str] | None]:
    """The benchmarks, and if the engine can run alone, its stand-ins' parts and its tokenizer's definition."""
    results = benchmark_all(service)
    logging.disable(logging.WARNING)  # pipelines warn of the check's odd requests
    try:
        return results, checked_parts(service, acceleration.options())
    except Exception as error:  # such as from a tokenizer that cannot be saved; the folder then works as any other
        print(f"The folder will load the original model too, as {first_line(error)}", file=sys.stderr)
        return results, None


def checked_parts(service: HandlerService, options: EngineOptions) -> tuple[Parts, str]:
    """Raises CompileError with the reason if the stand-ins cannot take the pipeline's place."""
    assert options.folder
    original = _usual_task(service, options.folder)
    pipeline, settings = original.model, replace(service.settings, parameters=None)
    config, table = pipeline.model.config, position_table(pipeline.model)
    values = config.to_dict() | {name: getattr(config, name) for name in _COMPUTED if hasattr(config, name)}
    parts = Parts(
        str(original.name),
        list(original.known_parameters or ()),
        type(pipeline).__name__,
        json.loads(json.dumps({name: value for name, value in values.items() if not name.startswith("_")})),
        table.positions if table else None,
        TokenizerFacts.of(pipeline.tokenizer),
    )
    definition = pipeline.tokenizer.backend_tokenizer.to_str()
    original = copy.copy(original)
    original.engine, original.settings = _MadeUpEngine(original), settings
    stand_in = parts.pipeline_on(original.engine, definition, settings)
    if stand_in.tokenizer.backend_tokenizer.to_str() != definition:
        raise CompileError("its tokenizer changes when it is saved")
    options = replace(options, samples=None)
    source = Source(parts.task, Path(str(options.folder)), settings, options, False, False, stand_in=stand_in)
    (task := catalogue.load_task(source)).prepare(options)
    assert isinstance(task, TextTask)
    _require_same_answers(original, task)
    return parts, definition


def _usual_task(service: HandlerService, folder: Path) -> TextTask:
    task, encoder_folder = service.task, Layout(folder).encoder_folder
    if service.description.script or service.description.takes_adapters or Adapter.of(folder):
        raise CompileError("it has a script or an adapter")
    is_plain = isinstance(task, TextTask) and not isinstance(task, TemplateClassifier | MultiVectorEmbeddings)
    if not (is_plain and task.batches and type(task.model).__name__ in PIPELINES):
        raise CompileError("only the usual tasks of text encoders run without it")
    names_code = any("auto_map" in read_settings(encoder_folder / f"{one}config.json") for one in ("", "tokenizer_"))
    if names_code or not is_stock(task.model.model) or task.model.model.config.sub_configs:
        raise CompileError("it has code of its own, or is made of several models")
    if service.settings.allow_missing_weights:
        raise CompileError("each start must see whether weights may be missing")
    if not task.model.tokenizer.is_fast or any(_is_own(task.model.tokenizer, name) for name in _METHODS):
        raise CompileError("its tokenizer does work in Python")
    assert isinstance(task, TextTask)
    return task


def _is_own(tokenizer: Any, name: str) -> bool:
    """Whether a method is written for this model's tokenizer, and may change what it gives."""
    if not hasattr(tokenizer, name):
        return False
    method = inspect.unwrap(getattr(type(tokenizer), name))
    is_common = method.__module__.startswith(("transformers.tokenization_utils", OUR_PACKAGE))
    return not (is_common or ("encode" in name and set(method.__code__.co_names) <= _ONLY_REFUSING))


class _MadeUpEngine(Engine):
    """Gives random outputs that differ with every input. They cost nothing, and bring out all labels."""

    name, precision = "made-up", "fp32"

    def __init__(self, task: TextTask) -> None:
        self.signature = task.engine.signature
        (outputs,) = task.engine.run_rows([min(task.built_in_samples(), key=length_of)])
        self._shapes = {name: values.shape for name, values in outputs.items()}

    def run(self, batch: Arrays) -> Arrays:
        raise NotImplementedError

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        return [{name: self._output(name, row) for name in self._shapes} for row in rows]

    def _output(self, name: str, row: Arrays) -> Any:
        inputs = [(key, row[key].tolist()) for key in self.signature.inputs if key in row]
        random, shape = np.random.default_rng(zlib.crc32(repr([name, inputs]).encode())), self._shapes[name]
        if name not in self.signature.per_token:
            return random.standard_normal(shape, np.float32)
        # The tokens' outputs overlap in memory, as each may be as wide as the vocabulary.
        shape, width = (length_of(row), *shape[1:]), int(np.prod(shape[1:]))
        values = random.standard_normal(shape[0] * _ROW_STEP + width, np.float32)
        return np.lib.stride_tricks.sliding_window_view(values, width, writeable=True)[:-1:_ROW_STEP].reshape(shape)


def _require_same_answers(original: TextTask, task: TextTask) -> None:
    lines = built_in_texts()
    tokenizers = original.model.tokenizer, task.model.tokenizer
    added = " ".join(token.content for token in tokenizers[0].added_tokens_decoder.values())
    for text in [*lines, _ODD_TEXT, added[: task.settings.max_text_length], ""]:
        wanted = {"return_special_tokens_mask": True, "return_offsets_mapping": True, "verbose": False}
        one, other = (dict(tokenizer(text, **wanted)) for tokenizer in tokenizers)
        if one != other or tokenizers[0].decode(one[TOKENS]) != tokenizers[1].decode(one[TOKENS]):
            raise CompileError("its tokenizer gives other tokens without transformers")
    has_answered = False
    for request in _requests(original, lines):
        expected, outcome = _outcome(original, request), _outcome(task, request)
        if expected != outcome and not _is_close(json.loads(expected), json.loads(outcome)):
            raise CompileError(f"an answer differs without it, for the parameters {json.dumps(request['parameters'])}")
        has_answered |= expected.startswith(b"[")
    if not has_answered or original.limit != task.limit:
        raise CompileError("it could not be compared on any request")


def _requests(task: TextTask, lines: list[str]) -> Iterator[dict[str, Any]]:
    """Each form of input with each set of parameters. Those that a task refuses must get the same refusal."""
    known, mask = task.known_parameters or {}, task.model.tokenizer.mask_token if task.name == "fill-mask" else ""
    short, odd = f"{lines[0]} {mask}", f"{mask}{_ODD_TEXT}{mask}"
    long = " ".join([short, *" ".join(lines * 2).split()[: min(task.limit, _MAX_LONG_TOKENS)]])
    pairs = [{"text": short, "text_pair": one} for one in (odd, "")]
    asked = [{"question": lines[1], "context": one} for one in (odd, long)]
    inputs = [short, [odd, short], long, *pairs, *asked, {"query": short, "texts": [odd, long]}]
    always = {"candidate_labels": "tea, bad news,"} if "candidate_labels" in known else {}
    for parameters in _PARAMETERS:
        if parameters.keys() <= known.keys():
            yield from ({"inputs": one, "parameters": always | parameters} for one in inputs)


def _outcome(task: TextTask, request: dict[str, Any]) -> bytes:
    """As JSON: a list for an answer, and a text for an error."""
    try:
        (outcome,) = run_until_complete(task.predict([task.read(copy.deepcopy(request), Budget(task.settings))]))
    except InferenceError as error:
        outcome = error
    if isinstance(outcome, Prediction):
        return write_json([outcome.value, outcome.truncated, outcome.tokens])
    return write_json(repr(outcome))


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        one, other = list(map(list, one.items())), list(map(list, other.items()))
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_close, one, other))
    return abs(one - other) < _ROUNDING if isinstance(one, float) and isinstance(other, float) else one == other
