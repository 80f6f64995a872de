"""Read a folder that sentence-transformers saved, and tell whether our own tasks compute all that it says."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.files import read_json, read_settings

EMBEDDER, CROSS_ENCODER, MULTI_VECTOR = "SentenceTransformer", "CrossEncoder", "MultiVectorEncoder"
KINDS = (EMBEDDER, CROSS_ENCODER, "SparseEncoder", MULTI_VECTOR)  # the library's classes
SCORE_FUNCTIONS = {"Identity": "none", "Sigmoid": "sigmoid"}  # as a text-classification pipeline names them
SETFIT_HEAD, SETFIT_CONFIG = "model_head.pkl", "config_setfit.json"
DENSE_FUNCTIONS = ("Identity", "Tanh", "ReLU")

_ANY = object()
_ONE_VECTOR = dict.fromkeys(["module_input_name", "module_output_name"], (None, "sentence_embedding"))
# For each file, the settings that we follow, with the values that we know. All else needs the library.
_OF_WHOLE = {
    **dict.fromkeys(["__version__", "model_type", "prompts", "default_prompt_name", "similarity_fn_name"], _ANY),
    **dict.fromkeys(["truncate_dim", "activation_fn", "keep_in_fp32_modules"], _ANY),
}
_OF_TRANSFORMER = dict.fromkeys(["max_seq_length", "do_lower_case", "unpad_inputs"], _ANY)
_OF_MODULES: dict[str, dict[str, Any]] = {
    "Pooling": dict.fromkeys(["embedding_dimension", "word_embedding_dimension", "include_prompt"], _ANY),
    "Dense": dict.fromkeys(["in_features", "out_features", "bias", "activation_function"], _ANY) | _ONE_VECTOR,
    "Normalize": _ONE_VECTOR,
    "Dropout": {"dropout": _ANY},
}
_USUAL_PASS = {
    EMBEDDER: ("feature-extraction", "last_hidden_state", "token_embeddings"),
    CROSS_ENCODER: ("sequence-classification", "logits", "scores"),
}


@dataclass(frozen=True)
class Module:
    path: str  # of its class
    folder: Path

    @property
    def kind(self) -> str:
        return _class_name(self.path, "sentence_transformers.")

    @property
    def config(self) -> dict[str, Any]:
        return read_settings(self.folder / "config.json")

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
        if self.kind == "ColBERT" or any(one.path.startswith("pylate.") for one in self.modules):
            self.kind = MULTI_VECTOR
        self.encoder_folder = next((one.folder for one in self.modules if one.kind == "Transformer"), folder)
        self.model_config = read_settings(self.encoder_folder / "config.json")
        files = sorted(self.encoder_folder.glob("sentence_*_config.json"), key=lambda file: "_bert_" not in file.name)
        self.encoder = read_settings(files[0]) if files else {}
        if kind and (kind == CROSS_ENCODER) != (self.kind == CROSS_ENCODER):
            self.kind, self.modules, self.settings, self.encoder = kind, [], {}, {}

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

    def obstacle(self) -> str | None:
        """What only the library itself computes in this model, if anything."""
        if self.kind not in _USUAL_PASS:
            return f"it is a {self.kind}"
        kinds = [one.kind for one in self.modules]
        architecture = (self.model_config.get("architectures") or [""])[0]
        start = ["Transformer", "Pooling"] if self.kind == EMBEDDER else ["Transformer"]
        may_follow = {"Dense", "Normalize", "Dropout"} if self.kind == EMBEDDER else set()
        if kinds and (kinds[: len(start)] != start or not set(kinds[len(start) :]) <= may_follow):
            return f"its modules are {', '.join(kinds)}"
        if self.kind == CROSS_ENCODER and architecture.endswith("ForCausalLM"):
            return "it scores with a language model's next token"
        if self.kind == CROSS_ENCODER and self.score_function not in (None, *SCORE_FUNCTIONS):
            return f"its scores go through {self.score_function}"
        is_seq2seq = self.model_config.get("is_encoder_decoder") or architecture.endswith("Encoder")
        if self.kind == EMBEDDER and kinds and is_seq2seq and not architecture.endswith("T5EncoderModel"):
            return "it uses half of an encoder-decoder"
        if self.encoder_folder != self.folder and (self.encoder_folder / "adapter_config.json").exists():
            return "a module of it has an adapter"
        return next((f"it sets {name}" for name in self._unknown_settings()), None)

    def _unknown_settings(self) -> list[str]:
        task, output, feature = _USUAL_PASS[self.kind]
        usual = {"transformer_task": [task], "module_output_name": [feature]}
        modalities = {"modality_config": [{"text": {"method": "forward", "method_output_name": output}}]}
        names = _unknown(self.settings, _OF_WHOLE) + _unknown(self.encoder, _OF_TRANSFORMER | usual | modalities)
        for module in self.modules[1:]:
            own = {name: value for name, value in module.config.items() if not name.startswith("pooling_mode")}
            names += _unknown(own, _OF_MODULES[module.kind])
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
