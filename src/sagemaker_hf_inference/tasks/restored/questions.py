"""The question answering pipeline of transformers 4.57."""

from collections.abc import Iterator
from typing import Any

from transformers.pipelines.base import ChunkPipeline

from sagemaker_hf_inference.tasks.text.spans import SpanFinder


class QuestionAnsweringPipeline(SpanFinder, ChunkPipeline):
    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = _load_video_processor = False

    def __call__(self, *given: Any, question: Any = None, context: Any = None, **parameters: Any) -> Any:
        if len(given) == 2 and all(isinstance(text, str) for text in given):
            asked = [{"question": given[0], "context": given[1]}]
        elif not given:
            questions = question if isinstance(question, list) else [question]
            contexts = context if isinstance(context, list) else [context] * len(questions)
            asked = [{"question": one, "context": text} for one, text in zip(questions, contexts, strict=True)]
        else:
            asked = list(given if len(given) > 1 or isinstance(given[0], dict) else given[0])
        for one in asked:
            if not isinstance(one, dict) or not (one.get("question") and one.get("context")):
                raise ValueError('Each input needs a "question" and a "context", neither of them empty.')
        return super().__call__(asked[0] if len(asked) == 1 else asked, **parameters)

    def preprocess(
        self, asked: dict[str, str], doc_stride: int | None = None, max_seq_len: int | None = None
    ) -> Iterator[dict[str, Any]]:
        import torch

        for chunk in super().preprocess(asked, doc_stride, max_seq_len):
            yield chunk | {name: torch.from_numpy(chunk[name]) for name in self.tokenizer.model_input_names}

    def _forward(self, chunk: dict[str, Any]) -> dict[str, Any]:
        outputs = self.model(**{name: chunk[name] for name in self.tokenizer.model_input_names})
        return {**chunk, "start": outputs["start_logits"].float(), "end": outputs["end_logits"].float()}
