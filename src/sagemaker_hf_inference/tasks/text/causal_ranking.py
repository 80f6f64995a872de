"""Rerankers that are causal models: a prompt holds the query and the document, and its last token gives the score.

A language model is made a classifier with one label, "yes" less "no". It is then batched and compiled as any other.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.engines.base import TOKENS, Arrays
from sagemaker_hf_inference.models.files import torch_weights
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, Layout
from sagemaker_hf_inference.tasks.base import NO_TRUNCATION, Call, Task
from sagemaker_hf_inference.tasks.kinds import text
from sagemaker_hf_inference.tasks.parameters import Fields, struct
from sagemaker_hf_inference.tasks.pipelines import load_part, load_pipeline
from sagemaker_hf_inference.tasks.spec import Source
from sagemaker_hf_inference.tasks.text.base import spend_tokens
from sagemaker_hf_inference.tasks.text.classification import CrossEncoder, TextClassification
from sagemaker_hf_inference.tasks.text.long_texts import Windows, clip, count_tokens, first_tokens, over, truncating
from sagemaker_hf_inference.tasks.text.pair_template import PairTemplate
from sagemaker_hf_inference.tasks.text.ranking import is_ranking
from sagemaker_hf_inference.tasks.text.sentence_library import PROMPTS, SentenceModel, needs_library, open_as_saved

logger = logging.getLogger(__name__)

_QWEN3_TOKENS = 8192  # its rerankers' limit; config.json has the far higher one of the model that they were made from
_LEAST_SHARE = 1 / 4  # of the room for both texts, that a long query must leave to the document


class TemplateClassifier(SentenceModel, TextClassification):
    """It ranks with its template. Other inputs are classified as they are, as the model may be no reranker."""

    own_parameters = struct(TextClassification.own_parameters, PROMPTS, instruction=text())
    template: PairTemplate
    max_length: int | None = None  # of a row with the template

    def is_templated(self, call: Call) -> bool:
        return is_ranking(call.inputs) or self.name == "text-ranking" or bool(self.layout.modules)

    def prompt_for(self, parameters: Mapping[str, Any]) -> str:
        """The instruction, which sentence-transformers calls the prompt."""
        given = parameters.get("instruction")
        if given and (parameters.get("prompt") or parameters.get("prompt_name")):
            raise InferenceError('"instruction", "prompt" and "prompt_name" all set the instruction. Give only one.')
        if (given or parameters.get("prompt")) and not self.template.takes_instruction:
            raise InferenceError("This model's template has no place for an instruction. Leave it out.")
        return given or super().prompt_for(parameters)

    def rows_for(self, call: Call, texts: Sequence[Any], options: dict[str, Any]) -> tuple[list[Arrays], bool]:
        if not self.is_templated(call):
            if call.parameters.get("instruction"):
                raise InferenceError('Only a ranking has an "instruction". Send {"query": ..., "texts": [...]}.')
            return super().rows_for(call, texts, options)
        if len(texts) != 2:
            raise self.wrong_input(texts[0])
        if options.get("truncation") == "only_first":
            raise InferenceError('This model cuts the document, which is the second text. Set "truncation": true.')
        limit = min(filter(None, [options.get("max_length"), self.max_length, self.limit]))
        return super().rows_for(call, texts, options | {"max_length": limit})

    def windows(self, call: Call, options: dict[str, Any], prompt: str = "") -> Windows:
        return super().windows(call, options, self.template.text(prompt, "", "") if self.is_templated(call) else prompt)

    def row_for(self, call: Call, prompt: str, texts: Sequence[str], options: dict[str, Any]) -> tuple[Arrays, bool]:
        if not self.is_templated(call):
            return super().row_for(call, prompt, texts, options)
        tokenizer, limit, side = self.model.tokenizer, options["max_length"], options.get("truncation_side") or "right"
        with truncating(tokenizer, side):
            document = self.text(clip(texts[1], limit, tokenizer, self.settings))
        query = first_tokens(texts[0], limit, tokenizer, self.settings)
        ids = self.template.ids(self.text(prompt), query, document)
        spend_tokens(call.budget, min(len(ids), limit), [prompt, query, document])
        if is_truncated := len(ids) > limit:
            # A window is cut only by the few tokens that it gains inside the template.
            if options.get("truncation") in NO_TRUNCATION and not call.parameters.get("long_text"):
                raise self._too_long(over(sum(map(len, texts)), limit), limit)
            ids = self._cut(ids, prompt, query, document, limit, side)
        return {TOKENS: np.array(ids, np.int64), "attention_mask": np.ones(len(ids), np.int64)}, is_truncated

    def _cut(self, ids: list[int], prompt: str, query: str, document: str, limit: int, side: str) -> list[int]:
        """Cut the document, and a query that leaves it little room. The prompt keeps its start and its end."""
        tokenizer, template = self.model.tokenizer, self.template
        place = template.document_in(ids, prompt, query)
        least = min(len(place), max(int((limit - len(template.ids(prompt, "", ""))) * _LEAST_SHARE), 1))
        while (room := limit - len(ids) + len(place)) < least:
            count = count_tokens(query, tokenizer)
            # Special tokens in it take more room than they count for.
            if (kept := max(count - (least - room), count // 4)) < 1:
                raise InferenceError(
                    f"The model's prompt and the instruction leave too few of {limit} tokens for the texts. "
                    'Shorten the instruction, or raise "max_length".'
                )
            query = first_tokens(query, kept, tokenizer, self.settings)
            place = template.document_in(ids := template.ids(prompt, query, document), prompt, query)
        own = ids[place.start : place.stop]
        own = own[max(len(own) - room, 0) :] if side == "left" else own[:room]
        return [*ids[: place.start], *own, *ids[place.stop :]]


class CausalReranker(TemplateClassifier, CrossEncoder):
    """One that is known to be a cross-encoder, and so has that class's defaults."""


def load_with_template(source: Source, kind: type[TemplateClassifier], parameters: Fields) -> Task | None:
    """None if the folder's model reads no template, or if only sentence-transformers computes it."""
    layout = Layout(source.folder, CROSS_ENCODER)
    is_qwen3 = str(layout.model_config.get("model_type")).startswith("qwen3")
    has_one_label = len(layout.model_config.get("id2label", [0, 1])) == 1
    is_classifier = layout.architecture.endswith("ForSequenceClassification") and has_one_label
    is_writer = layout.scores_next_token and kind is CausalReranker and bool(torch_weights(layout.encoder_folder))
    may_have_template = layout.uses_template if layout.modules else is_writer or is_qwen3
    if not ((is_writer or is_classifier) and may_have_template) or layout.obstacle(with_template=True):
        return None
    if source.is_on_neuron or needs_library(source):
        return None
    tokenizer = load_part("AutoTokenizer", layout.encoder_folder, source.settings)
    template = _own_template(tokenizer, layout)
    if not (template or is_qwen3 or (is_writer and "<|im_start|>" in tokenizer.get_vocab())):
        return None
    pipeline = _as_classifier(source, layout) if is_writer else open_as_saved(source, layout, "text-classification")
    if pipeline is None:
        return None
    task, config = kind(source.task, pipeline, source.settings, parameters), pipeline.model.config
    task.layout, task.template = layout, template or PairTemplate(tokenizer, None)
    if not template:
        level = logging.INFO if is_qwen3 else logging.WARNING
        logger.log(level, "The folder has no template for a query and a document, so it ranks with Qwen3-Reranker's")
        task.max_length = source.settings.max_sequence_length or _QWEN3_TOKENS
    if is_writer or (config.pad_token_id is None and kind is CausalReranker):
        config.pad_token_id = _unused_id(task.template, tokenizer, config.vocab_size)
    return task


def _own_template(tokenizer: Any, layout: Layout) -> PairTemplate | None:
    """A template for chats may print any role, so without sentence-transformers' files it must name these two."""
    names_roles = all(re.search(f"[\"']{role}[\"']", str(tokenizer.chat_template)) for role in ("query", "document"))
    template = PairTemplate(tokenizer, (layout.encoder.get("processing_kwargs") or {}).get("chat_template", {}))
    return template if template.holds_pair and (layout.modules or names_roles) else None


def _unused_id(template: PairTemplate, tokenizer: Any, vocabulary: int) -> int | None:
    """A token to pad with that no row ends in, as a classifier reads the last that is another."""
    ids = (*range(len(tokenizer), vocabulary), *tokenizer.all_special_ids)
    last = template.ids("", "a", "a")[-1]
    return next((one for one in ids if one != last and one < vocabulary), None)


def _as_classifier(source: Source, layout: Layout) -> Any:
    """A classifier's pipeline on the language model's own layers, if that gives the same scores."""
    import torch
    import transformers

    writer = open_as_saved(source, layout, "text-generation")
    model, vocabulary, config = writer.model, writer.tokenizer.get_vocab(), writer.model.config
    saved = layout.modules[-1].config if layout.modules else None
    yes, no = (saved["true_token_id"], saved.get("false_token_id")) if saved else map(vocabulary.get, ("yes", "no"))
    if yes is None or (no is None and not saved):
        return None
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    if source.options.choice.precision in ("fp32", "int8"):  # before the difference of two rows is rounded
        model.float()
    head, probe = model.get_output_embeddings(), torch.tensor([[yes]], device=model.device)
    with torch.no_grad():  # some models scale or cap their logits after the head
        hidden = model.base_model(probe)[0]
        if not torch.allclose(head(hidden).float().cpu(), model(probe).logits.float().cpu(), atol=1e-3):
            return None
        config.num_labels = 1
        with torch.device("meta"):
            classifier = transformers.AutoModelForSequenceClassification.from_config(config)
        if [name for name, _ in classifier.named_children()] != [model.base_model_prefix, "score"]:
            return None
        score = torch.nn.Linear(head.in_features, 1, head.bias is not None, hidden.device, hidden.dtype)
        for name, values in head.named_parameters():
            score.get_parameter(name).copy_(values[yes] - (0 if no is None else values[no]))
    classifier.add_module(model.base_model_prefix, model.base_model)
    classifier.add_module("score", score)
    config.architectures = [type(classifier).__name__]
    parts = {"model": classifier.eval(), "tokenizer": writer.tokenizer, "device": model.device}
    return load_pipeline("text-classification", layout.encoder_folder, source.settings, **parts)
