"""Read a folder that sentence-transformers saved, and tell whether our own tasks compute all that it says."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.files import read_json, read_settings

KINDS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")  # the library's classes
EMBEDDER, CROSS_ENCODER, SPARSE, MULTI_VECTOR = KINDS
SCORE_FUNCTIONS = {"Identity": "none", "Sigmoid": "sigmoid"}  # as a text-classification pipeline names them
SETFIT_HEAD, SETFIT_CONFIG = "model_head.pkl", "config_setfit.json"
COLBERT_METADATA = "artifact.metadata"
DENSE_FUNCTIONS = ("Identity", "Tanh", "ReLU")

_OTHER_NAMES = {"MLMTransformer": "Transformer", "pylate.models.Dense.Dense": "Dense"}
# Older files have a switch for each mode of pooling.
_POOLING_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ANY = object()


def _any(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _ANY)


# For each file, the settings that we follow, with the values that we know. All else needs the library.
_OF_WHOLE = _any("__version__ model_type prompts default_prompt_name similarity_fn_name keep_in_fp32_modules")
_OF_TRANSFORMER = _any("max_seq_length unpad_inputs")
_OF_MODULES = {
    "Pooling": _any("embedding_dimension word_embedding_dimension include_prompt"),
    "Dense": _any("in_features out_features bias activation_function"),
    "Normalize": {},
    "Dropout": _any("dropout"),
    "SpladePooling": _any("embedding_dimension word_embedding_dimension chunk_size")
    | {"pooling_strategy": ["max", "sum"], "activation_function": ["relu", "log1p_relu"]},
    "MultiVectorMask": _any("skiplist_words skiplist_tasks"),
    "LogitScore": _any("true_token_id false_token_id"),
}
_LENGTHS = _any("query_length document_length query_expansion")
_OF_PYLATE = _any("query_prefix document_prefix skiplist_words do_query_expansion attend_to_expansion_tokens")
_CASE = _any("do_lower_case")
_PROMPTING = {"processing_kwargs": [{"chat_template": {"add_generation_prompt": True}}]}


@dataclass(frozen=True)
class _Pass:
    """A way through a model that our own tasks compute."""

    modules: str  # a pattern for their kinds
    task: str  # these three are the Transformer module's
    output: str
    feature: str
    vector: str  # what the other modules work on
    of_whole: dict[str, Any]
    of_transformer: dict[str, Any]


_HIDDEN_STATES = "feature-extraction", "last_hidden_state", "token_embeddings"
_LANGUAGE_MODEL = "a CrossEncoder that scores with a next token"
_PASSES = {
    EMBEDDER: _Pass(
        "Transformer Pooling( Dense| Normalize| Dropout)*",
        *_HIDDEN_STATES, "sentence_embedding", _any("truncate_dim"), _CASE,
    ),
    SPARSE: _Pass(
        "Transformer SpladePooling", "fill-mask", "logits", "token_embeddings", "", _any("max_active_dims"), _CASE
    ),
    MULTI_VECTOR: _Pass(
        "Transformer( Dense)*( MultiVectorMask)?( Normalize)?",
        *_HIDDEN_STATES, "token_embeddings", _LENGTHS | _OF_PYLATE, _LENGTHS,
    ),
    CROSS_ENCODER: _Pass(
        "Transformer", "sequence-classification", "logits", "scores", "", _any("activation_fn"), _CASE | _PROMPTING
    ),
    _LANGUAGE_MODEL: _Pass(
        "Transformer LogitScore",
        "text-generation", "logits", "causal_logits", "causal_logits", _any("activation_fn"), _PROMPTING,
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Module:
    path: str  # of its class
    folder: Path

    @property
    def kind(self) -> str:
        name = _class_name(self.path, "sentence_transformers.")
        return _OTHER_NAMES.get(name, name)

    @property
    def config(self) -> dict[str, Any]:
        return read_settings(self.folder / "config.json")

    @property
    def pooling_modes(self) -> list[str]:
        config = self.config
        old = [mode for mode, switch in _POOLING_SWITCHES.items() if config.get(f"pooling_mode_{switch}")]
        modes = config.get("pooling_mode") or old or "mean"
        return [modes] if isinstance(modes, str) else modes

    @property
    def activation(self) -> str:
        """The class of a Dense module's activation function."""
        return _class_name(self.config.get("activation_function", "torch.nn.Tanh"), "torch.")


class Layout:
    """A folder's modules and settings. For a plain transformers folder, there are none."""

    def __init__(self, folder: Path, kind: str | None = None) -> None:
        """`kind` is the class to load it as. As in the library, what another class saved then counts for nothing."""
        self.folder, self.modules = folder, _modules(folder)
        self.settings = read_settings(folder / "config_sentence_transformers.json") if self.modules else {}
        self.kind: str = self.settings.get("model_type") or EMBEDDER
        self.encoder_folder = next((one.folder for one in self.modules if one.kind == "Transformer"), folder)
        self.model_config = read_settings(self.encoder_folder / "config.json")
        files = sorted(self.encoder_folder.glob("sentence_*_config.json"), key=lambda file: "_bert_" not in file.name)
        self.encoder = read_settings(files[0]) if files else {}
        if self.is_pylate or self.is_stanford:
            self.kind = MULTI_VECTOR
        elif any(one.kind == "SpladePooling" for one in self.modules):
            self.kind = SPARSE
        if kind and kind != self.kind and (kind != EMBEDDER or self.kind == CROSS_ENCODER):
            self.kind, self.modules, self.settings, self.encoder = kind, [], {}, {}

    @property
    def architecture(self) -> str:
        return (self.model_config.get("architectures") or [""])[0]

    @property
    def is_pylate(self) -> bool:
        is_named = self.settings.get("model_type") == "ColBERT" or "query_prefix" in self.settings
        return is_named or any(one.path.startswith("pylate.") for one in self.modules)

    @property
    def is_stanford(self) -> bool:
        """Whether the original ColBERT code saved the folder, with the projection among the encoder's weights."""
        return not self.modules and (
            self.architecture.endswith("ColBERT") or (self.folder / COLBERT_METADATA).is_file()
        )

    @property
    def uses_template(self) -> bool:
        """Whether the library puts texts into the tokenizer's chat template."""
        return "message" in (self.encoder.get("modality_config") or {})

    @property
    def prompts(self) -> dict[str, str]:
        return {name: text or "" for name, text in (self.settings.get("prompts") or {}).items()}

    @property
    def score_function(self) -> str | None:
        """The class that a cross-encoder's logits go through, if the folder names one. Each release has its place."""
        config = self.model_config
        named = self.settings.get("activation_fn") or (config.get("sentence_transformers") or {}).get("activation_fn")
        named = named or config.get("sbert_ce_default_activation_function")
        return _class_name(named, "torch.") if named else None

    @property
    def foreign_functions(self) -> list[str]:
        """Activations from outside torch, for which the library would quietly take others unless it may run code."""
        named = [self.score_function] if self.kind == CROSS_ENCODER else []
        named += [one.activation for one in self.modules if one.kind == "Dense"]
        return [name for name in named if name and "." in name]

    @property
    def scores_next_token(self) -> bool:
        return self.kind == CROSS_ENCODER and self.architecture.endswith("ForCausalLM")

    def obstacle(self, *, with_template: bool = False) -> str | None:
        """What only the library itself computes in this model, if anything. `with_template`, a pair goes into one."""
        if self.kind not in _PASSES:
            return f"it is a {self.kind}"
        usual, kinds = _PASSES[_LANGUAGE_MODEL if self.scores_next_token else self.kind], [m.kind for m in self.modules]
        if kinds and not re.fullmatch(usual.modules, " ".join(kinds)):
            return f"its modules are {', '.join(kinds)}"
        if self.scores_next_token and not with_template:
            return "it scores with a language model's next token"
        if self.kind == CROSS_ENCODER and self.score_function not in (None, *SCORE_FUNCTIONS):
            return f"its scores go through {self.score_function}"
        is_seq2seq = self.model_config.get("is_encoder_decoder") or self.architecture.endswith("Encoder")
        if self.kind != CROSS_ENCODER and kinds and is_seq2seq and not self.architecture.endswith("T5EncoderModel"):
            return "it uses half of an encoder-decoder"
        if self.encoder_folder != self.folder and (self.encoder_folder / "adapter_config.json").exists():
            return "a module of it has an adapter"
        return next((f"it sets {name}" for name in self._unknown_settings(usual, with_template)), None)

    def _unknown_settings(self, usual: _Pass, with_template: bool) -> list[str]:
        forward = {"method": "forward", "method_output_name": usual.output}
        modalities = {"text": forward} | ({"message": forward | {"format": "flat"}} if with_template else {})
        own = {"transformer_task": [usual.task], "module_output_name": [usual.feature], "modality_config": [modalities]}
        names = _unknown(self.settings, _OF_WHOLE | usual.of_whole)
        names += _unknown(self.encoder, _OF_TRANSFORMER | usual.of_transformer | own)
        # PyLate's Dense works on tokens whatever it says.
        vectors = [usual.vector, "sentence_embedding"] if self.is_pylate else [usual.vector]
        for module in self.modules[1:]:
            config = {name: value for name, value in module.config.items() if not name.startswith("pooling_mode")}
            wiring = dict.fromkeys(["module_input_name", "module_output_name"], vectors)
            names += _unknown(config, _OF_MODULES[module.kind] | wiring)
            if module.kind == "Dense" and module.activation not in DENSE_FUNCTIONS:
                names.append(f"the activation {module.activation}")
        return names


def is_setfit(folder: Path) -> bool:
    return (folder / SETFIT_HEAD).exists() or (folder / SETFIT_CONFIG).exists()


def has_pooling_in_graph(folder: Path) -> bool:
    """Whether optimum-neuron exported the folder from sentence-transformers. It keeps none of the modules' files."""
    return bool((read_json(folder / "config.json") or {}).get("neuron", {}).get("model_type") == "transformer")


def _unknown(settings: dict[str, Any], known: dict[str, Any]) -> list[str]:
    return [
        name
        for name, value in settings.items()
        if value and known.get(name) is not _ANY and value not in known.get(name, ())
    ]


def _class_name(path: str, package: str) -> str:
    """A class's bare name if it is that package's. Another's keeps its path, and so passes for none that we know."""
    return path.rpartition(".")[2] if path.startswith(package) else path


def _modules(folder: Path) -> list[Module]:
    try:
        return [Module(str(one["type"]), folder / one["path"]) for one in read_json(folder / "modules.json") or []]
    except (KeyError, TypeError):
        raise StartupError(f"{folder / 'modules.json'} does not list modules. Save the model again.") from None
