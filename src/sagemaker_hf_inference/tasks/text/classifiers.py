"""The tasks that classify and rank texts, and which class serves a folder for them."""

from sagemaker_hf_inference.core.schemas import (
    LABELLED,
    LABELS,
    RANK,
    TaskSchema,
    array,
    either,
    kind_of_rows,
    one_or_many,
    record,
)
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, Layout, is_setfit
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.catalogue import load_plain
from sagemaker_hf_inference.tasks.kinds import HOSTED_API, NAME, SCORING, TOKENIZE
from sagemaker_hf_inference.tasks.parameters import struct
from sagemaker_hf_inference.tasks.spec import Source, TaskSpec
from sagemaker_hf_inference.tasks.text.causal_ranking import CausalReranker, TemplateClassifier, load_with_template
from sagemaker_hf_inference.tasks.text.classification import CrossEncoder, LibraryCrossEncoder, TextClassification
from sagemaker_hf_inference.tasks.text.sentence_library import load_sentence_model
from sagemaker_hf_inference.tasks.text.setfit import load_setfit


def _load_classifier(source: Source) -> Task:
    if is_setfit(source.folder):
        return load_setfit(source)
    saved = Layout(source.folder)
    # Older releases of sentence-transformers saved no modules, and left only the scores' function in config.json.
    is_cross_encoder = saved.kind == CROSS_ENCODER or (saved.score_function is not None and not saved.modules)
    if is_cross_encoder:
        return _load_cross_encoder(source)
    return load_with_template(source, TemplateClassifier, CLASSIFICATION.fields) or load_plain(source)


def _load_cross_encoder(source: Source) -> Task:
    causal = load_with_template(source, CausalReranker, RANKING.fields)
    return causal or load_sentence_model(source, CROSS_ENCODER, CrossEncoder, LibraryCrossEncoder, RANKING.fields)


_PAIRS = one_or_many(either(str, record({"text_pair": str}, text=str)))

CLASSIFICATION = TaskSpec(
    "text-classification",
    TaskSchema(_PAIRS, LABELS, "The soup was lovely."),
    batched_class=TextClassification,
    parameters=struct(
        HOSTED_API, SCORING, TOKENIZE, return_all_scores=bool, is_split_into_words=bool, return_tensors=bool | NAME
    ),
    aliases=("sentiment-analysis",),
    architectures="ForSequenceClassification",
    load=_load_classifier,
    on_neuron=True,
    rows=kind_of_rows(LABELLED, "top_k", unless=("return_all_scores",)),
)
RANKING = TaskSpec(
    "text-ranking",
    TaskSchema(
        either(record(query=str, texts=list[str]), _PAIRS),
        either(array(RANK), LABELS),
        {"query": "Who makes honey?", "texts": ["The ferry is late.", "Bees make honey."]},
    ),
    batched_class=CrossEncoder,
    parameters=CLASSIFICATION.parameters,
    aliases=("sentence-ranking",),
    load=_load_cross_encoder,
    on_neuron=True,
)
