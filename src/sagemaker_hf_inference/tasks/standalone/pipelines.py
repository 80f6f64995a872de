"""Stand-ins for transformers' text pipelines, in NumPy, with the steps that the batched tasks call.

Each has the name of the class that it stands for. It takes every parameter in its task's spec.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, softmax
from sagemaker_hf_inference.tasks.base import score_function
from sagemaker_hf_inference.tasks.standalone.tokenizer import StandaloneTokenizer
from sagemaker_hf_inference.tasks.text.spans import SpanFinder

Options = dict[str, Any]
Steps = tuple[Options, Options, Options]  # the parameters for preprocessing, the forward pass and postprocessing


@dataclass
class StandaloneModel:
    config: SimpleNamespace
    stored_engine: Engine
    positions: int | None  # in the original's table of them


class StandalonePipeline:
    framework = "np"

    def __init__(self, model: StandaloneModel, tokenizer: StandaloneTokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._preprocess_params, _, self._postprocess_params = self._sanitize_parameters()

    def _sanitize_parameters(self, **parameters: Any) -> Steps:
        raise NotImplementedError


class FeatureExtractionPipeline(StandalonePipeline):
    def _sanitize_parameters(self, **parameters: Any) -> Steps:
        return parameters.get("tokenize_kwargs") or {}, {}, {}


class TextClassificationPipeline(StandalonePipeline):
    def _sanitize_parameters(self, **parameters: Any) -> Steps:
        after: Options = {}
        if (every := parameters.pop("return_all_scores", None)) is None:
            every = getattr(self.model.config, "return_all_scores", None)
        if "top_k" in parameters:
            after = {"top_k": parameters.pop("top_k"), "_legacy": False}
        elif every is not None:
            after = {"top_k": None if every else 1}
        if function := parameters.pop("function_to_apply", None):
            after["function_to_apply"] = function.lower()
        return parameters, {}, after

    def postprocess(
        self, outputs: Arrays, function_to_apply: str | None = None, top_k: int | None = 1, _legacy: bool = True
    ) -> Any:
        """With `_legacy`, the best label alone, or else all of them in the model's order."""
        config, scores = self.model.config, outputs["logits"][0].astype(np.float32)
        if not function_to_apply and config.problem_type != "regression":
            function_to_apply = score_function(config.num_labels, config.problem_type)
        if function_to_apply == "softmax":
            scores = softmax(scores)
        elif function_to_apply == "sigmoid":
            scores = 1 / (1 + np.exp(-scores))
        places = range(len(scores)) if _legacy and top_k != 1 else np.argsort(-scores, kind="stable")[:top_k].tolist()
        labelled = [{"label": config.id2label[place], "score": float(scores[place])} for place in places]
        return labelled[0] if _legacy and top_k == 1 else labelled


class ZeroShotClassificationPipeline(StandalonePipeline):
    def _sanitize_parameters(self, **parameters: Any) -> Steps:
        if isinstance(labels := parameters.get("candidate_labels"), str):
            labels = list(filter(None, map(str.strip, labels.split(","))))
        several = parameters.get("multi_label" if parameters.get("multi_class") is None else "multi_class")
        before = {"candidate_labels": labels, "hypothesis_template": parameters.get("hypothesis_template")}
        return before if parameters else {}, {}, {"multi_label": several}

    def postprocess(self, chunks: list[Options], multi_label: bool | None = None) -> Options:
        """The labels stay in their order, as the task sorts them."""
        logits, ids = np.concatenate([chunk["logits"] for chunk in chunks]), self.model.config.label2id
        entailment = next((ids[name] for name in ids if name.lower().startswith("entail")), -1)
        if multi_label or len(chunks) == 1:  # each against its contradiction, which is at the other end
            scores = softmax(logits[:, [0 if entailment else -1, entailment]])[:, 1]
        else:
            scores = softmax(logits[:, entailment])
        return {"labels": [chunk["candidate_label"] for chunk in chunks], "scores": scores.tolist()}


class QuestionAnsweringPipeline(SpanFinder, StandalonePipeline):
    pass


class FillMaskPipeline(StandalonePipeline):
    def _sanitize_parameters(self, **parameters: Any) -> Steps:
        after = {"top_k": parameters["top_k"]} if parameters.get("top_k") else {}
        if (targets := parameters.get("targets")) is not None:
            ids = map(self._first_id, [targets] if isinstance(targets, str) else targets)
            after["target_ids"] = np.array(list({one for one in ids if one is not None}))
        return {"tokenizer_kwargs": parameters.get("tokenizer_kwargs") or {}}, {}, after

    def _first_id(self, target: str) -> int | None:
        if (known := self.tokenizer.backend_tokenizer.token_to_id(target)) is not None:
            return known
        encoded = self.tokenizer(target, add_special_tokens=False, truncation=True, max_length=1)
        return next(iter(encoded[TOKENS]), None)

    def postprocess(self, outputs: Arrays, top_k: int = 5, target_ids: NDArray[Any] | None = None) -> Any:
        tokenizer, ids = self.tokenizer, outputs[TOKENS][0].tolist()
        masks = [place for place, one in enumerate(ids) if one == tokenizer.mask_token_id]

        def filled(place: int, token: int, score: float) -> Options:
            row = [one for one in (*ids[:place], token, *ids[place + 1 :]) if one != tokenizer.pad_token_id]
            sequence = tokenizer.decode(row, skip_special_tokens=len(masks) == 1)
            return {"score": score, "token": token, "token_str": tokenizer.decode([token]), "sequence": sequence}

        def candidates(place: int) -> list[Options]:
            scores = softmax(outputs["logits"][0, place])
            tokens = np.arange(len(scores)) if target_ids is None else target_ids
            if top_k < len(tokens):
                tokens = tokens[np.argpartition(-scores[tokens], top_k)[:top_k]]
            best = tokens[np.argsort(-scores[tokens])].tolist()
            return [filled(place, token, float(scores[token])) for token in best]

        return candidates(masks[0]) if len(masks) == 1 else list(map(candidates, masks))
