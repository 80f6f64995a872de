"""Nothing in the installed transformers goes round a guard. When a new release fails here, read the class it names."""

import ast
import json
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import models

pytestmark = pytest.mark.both_transformers

TOKENIZERS = {"PreTrainedTokenizerBase", "MistralCommonTokenizer"}
MODELS = {"PreTrainedModel", "TFPreTrainedModel"}
# For each method, the classes whose subclasses are all guarded, however they override it.
GUARDED_FAMILIES = {
    "apply_chat_template": TOKENIZERS | {"ProcessorMixin"},
    "__call__": TOKENIZERS,
    "generate": MODELS,
}
# Here only the base class is guarded, so an override must call it.
GUARDED_BASES = {"__call__": {"Pipeline"}, "from_pretrained": {"PreTrainedModel", "PreTrainedTokenizerBase"}}
HARMLESS = {
    "RagTokenizer.__call__": "passes the call to a tokenizer",
    "TimmBackbone.from_pretrained": "timm loads the weights, and fails if any are missing",
    "MtpModel.from_pretrained": "fails if any weights are missing",
    "MistralCommonBackend.from_pretrained": "fails if its file is missing",
    "FlaxGenerationMixin.generate": "Flax is not served",
    "FlaxWhisperForConditionalGeneration.generate": "likewise",
    **dict.fromkeys(
        [
            *("GenerateRunner.generate", "CBGenerateRunner.generate", "Seq2SeqLMExportableModule.generate"),
            *(f"TorchExportableModule{kind}.generate" for kind in ("ForDecoderOnlyLM", "ForVLM", "WithStaticCache")),
        ],
        "a tool for exporting or timing models, which no loader returns",
    ),
}
CLASS_OR_ALIAS = re.compile(r"\n(?:class (\w+)\(([^)]*)\)|([A-Z]\w+) = ([A-Z]\w+)$)", re.MULTILINE)
RENDERS = re.compile(r"\b(render_jinja_template|_compile_jinja_template)\(")


def ways_round(sources):
    """The methods in these files' texts that do a guarded method's work, and that no guard would see."""
    parents = {}
    for text in sources.values():
        for child, names, alias, original in CLASS_OR_ALIAS.findall(text):
            parents.setdefault(child or alias, set()).update(re.findall(r"\w+", names or original))

    def family(cls, seen=()):
        return {cls}.union(*(family(one, (*seen, cls)) for one in parents.get(cls, ()) if one not in seen))

    def is_in(cls, roots):
        """Whether it descends from one of `roots`, or is a mixin of only such classes."""
        users = (one for one in parents if cls in parents[one] and one != cls)
        return bool(family(cls) & roots) or {is_in(one, roots) for one in users} == {True}

    def is_covered(file, cls, name, body):
        if cls not in (bases := GUARDED_BASES.get(name, set())) and bases & family(cls):
            return f"super().{name}(" in body
        if name in GUARDED_FAMILIES and (name != "__call__" or "tokenization_" in file):
            return is_in(cls, GUARDED_FAMILIES[name])
        return not RENDERS.search(body)

    methods = ((file, *method) for file, text in sources.items() for method in methods_in(file, text))
    return {f"{cls}.{name}" for file, cls, name, body in methods if not is_covered(file, cls, name, body)} - {*HARMLESS}


def methods_in(file, text):
    """Each method's class, name and code, unless the file plainly has none that matters."""
    names = ["generate", "from_pretrained", "apply_chat_template"]
    names += ["__call__"] if "tokenization_" in file or "Pipeline" in text else []
    if "jinja_template(" in text or any(f"def {name}(" in text for name in names):
        lines = text.split("\n")
        for cls in (node for node in ast.parse(text).body if isinstance(node, ast.ClassDef)):
            # Of several with one name, the others only declare its types.
            for name, method in {one.name: one for one in cls.body if isinstance(one, ast.FunctionDef)}.items():
                yield cls.name, name, "\n".join(lines[method.lineno : method.end_lineno])


def test_the_installed_transformers_has_no_way_round_a_guard():
    files = Path(find_spec("transformers").origin).parent.rglob("*.py")
    # The others are templates, scripts and placeholders, which no loader imports.
    real = (file for file in files if not file.name.startswith(("modular_", "convert_", "dummy_")))
    sources = {str(file): file.read_text(encoding="utf-8") for file in real}
    assert len(sources) > 1000
    assert ways_round(sources) == set()


@pytest.mark.parametrize(
    ("parent", "method", "body", "is_found"),
    [
        ("PushToHubMixin", "apply_chat_template", "pass", True),
        ("ProcessorMixin", "apply_chat_template", "pass", False),
        ("PushToHubMixin", "__call__", "pass", True),
        ("Module", "generate", "pass", True),
        ("BertPreTrainedModel", "generate", "pass", False),
        ("BertPreTrainedModel", "from_pretrained", "return cls()", True),
        ("Pipeline", "__call__", "return self.run_single(data)", True),
        ("Pipeline", "__call__", "return super().__call__(data)", False),
        ("ProcessorMixin", "render", "return render_jinja_template(data)", True),
    ],
)
def test_the_scan_finds_each_kind_of_way(parent, method, body, is_found):
    sources = {
        "modeling_bert.py": "\nclass BertPreTrainedModel(PreTrainedModel): pass",
        "tokenization_new.py": f"\nclass New({parent}):\n    def {method}(self, data):\n        {body}",
    }
    assert ways_round(sources) == ({f"New.{method}"} if is_found else set())


@pytest.fixture
def calling(load, tmp_path):
    """A service whose script makes `made` and then calls it so."""

    def start(made, call, **environ):
        script = f"import torch, transformers as t\n{made}\ndef load_fn(folder): pass\n"
        script += f"def run(inputs, parameters): return {call}\ndef predict_fn(data, _): return run(**data)"
        return load(models.with_script(tmp_path / "model", script), **environ)

    return start


def too_large(service, inputs, **parameters):
    response = service.send({"inputs": inputs, "parameters": parameters})
    assert response.status == 413, response.body
    return json.loads(response.body)["message"]


# Without mistral-common these cannot be loaded, and a refusal comes before their own code.
MISTRAL_CODE = """
from transformers import tokenization_mistral_common as module
made = object.__new__(getattr(module, "MistralCommonBackend", None) or module.MistralCommonTokenizer)
"""
MISTRAL = pytest.param(
    MISTRAL_CODE,
    marks=pytest.mark.skipif(version("transformers") < "5" and not find_spec("mistral_common"), reason="cannot import"),
)
VOXTRAL = """
from transformers.models.voxtral.processing_voxtral import VoxtralProcessor
made = object.__new__(VoxtralProcessor)
"""
OWN_TOKENIZER = """
class Own(t.PreTrainedTokenizerBase):
    def apply_chat_template(self, chat, chat_template=None): return len(chat)
    def __call__(self, text): return len(text)
made = Own()
"""


@pytest.mark.parametrize("made", [MISTRAL, VOXTRAL, OWN_TOKENIZER], ids=["Mistral", "Voxtral", "own"])
def test_a_class_with_its_own_apply_chat_template_is_guarded(calling, made):
    service = calling(made, "made.apply_chat_template(inputs, **parameters)")
    assert "never opened" in service.refusal([{"role": "user", "content": [{"type": "audio", "path": __file__}]}])
    assert "MEDIA_HOSTS" in service.refusal([{"role": "user", "content": [{"url": "http://127.0.0.1:1/a.png"}]}])
    assert "cannot bring" in service.refusal([{"role": "user", "content": "hello"}], chat_template="{{ 7 * 7 }}")


@pytest.mark.parametrize("made", [MISTRAL], ids=["Mistral"])
def test_its_padding_is_limited(calling, made):
    service = calling(made, "made.apply_chat_template(inputs, **parameters)")
    assert "padded" in service.refusal([{"role": "user", "content": "hello"}], padding="max_length", max_length=10**9)


def test_a_url_in_a_text_or_a_tool_call_passes_and_a_positional_template_does_not(calling):
    service = calling(OWN_TOKENIZER, "made.apply_chat_template(inputs, parameters.get('chat_template'))")
    url = "http://127.0.0.1:1/a"
    chat = [{"role": "user", "content": url}, {"role": "assistant", "tool_calls": [{"arguments": {"url": url}}]}]
    assert service.ask(chat) == 2
    assert "cannot bring" in service.refusal(chat, chat_template="{{ 7 * 7 }}")


@pytest.mark.parametrize(
    "made",
    [MISTRAL, OWN_TOKENIZER, "made = object.__new__(t.LayoutLMv3TokenizerFast)"],
    ids=["Mistral", "own", "LayoutLM"],
)
def test_a_tokenizer_with_its_own_call_is_limited(calling, made):
    service = calling(made, "made(inputs)", SAGEMAKER_HF_MAX_TEXT_LENGTH="50", SAGEMAKER_HF_MAX_INPUTS="5")
    assert "MAX_TEXT_LENGTH" in too_large(service, "word " * 11)
    assert "MAX_INPUTS" in too_large(service, ["word"] * 6)


MUSICGEN = """
from transformers.models.musicgen.configuration_musicgen import MusicgenDecoderConfig
sizes = dict(vocab_size=16, hidden_size=8, ffn_dim=8, num_hidden_layers=1, num_attention_heads=1, num_codebooks=1)
made = t.MusicgenForCausalLM(MusicgenDecoderConfig(**sizes, pad_token_id=16, bos_token_id=16)).eval()
made.generation_config.decoder_start_token_id = 16
"""


def test_a_model_with_its_own_generation_loop_is_guarded(calling):
    call = "made.generate(torch.tensor([[16]]), num_return_sequences=1, **parameters).shape[-1]"
    service = calling(MUSICGEN, call, SAGEMAKER_HF_MAX_GENERATED_TOKENS="20")
    if version("transformers") >= "5":  # in 4.57 this loop fails by itself
        assert service.ask(None, max_new_tokens=5) == 5
    assert "MAX_GENERATED_TOKENS" in too_large(service, None, max_new_tokens=21)
    assert "max_new_tokens" in service.refusal(None, max_new_tokens=-3)
    assert "would run code" in service.refusal(None, custom_generate="somewhere")


def test_so_is_a_generate_that_comes_with_the_models_folder(calling, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    models.tiny_writer("GPT2LMHeadModel", tmp_path / "own")
    (tmp_path / "own/custom_generate").mkdir()
    source = "def generate(model, input_ids, max_new_tokens): return [model.config.model_type] * max_new_tokens"
    (tmp_path / "own/custom_generate/generate.py").write_text(source)
    made = f"made = t.AutoModelForCausalLM.from_pretrained({str(tmp_path / 'own')!r}, trust_remote_code=True)"
    call = "made.generate(input_ids=torch.tensor([[5]]), **parameters)"
    service = calling(made, call, SAGEMAKER_HF_MAX_GENERATED_TOKENS="20")
    assert service.ask(None, max_new_tokens=2) == ["gpt2", "gpt2"]
    assert "MAX_GENERATED_TOKENS" in too_large(service, None, max_new_tokens=21)
