"""Captions, questions about pictures, and picture to picture, with the answers of transformers 4.57."""

from typing import Any

from PIL import Image
from transformers import Pipeline
from transformers.image_utils import load_image

from sagemaker_hf_inference.tasks.restored.sequences import length_default


class _PicturePipeline(Pipeline):
    _load_image_processor = _load_tokenizer = True
    _load_processor = _load_feature_extractor = _load_video_processor = False

    def _pixels(self, image: Any, **options: Any) -> dict[str, Any]:
        return dict(self.image_processor(images=load_image(image), return_tensors="pt", **options).to(self.dtype))

    def _texts(self, sequences: Any) -> list[str]:
        return self.tokenizer.batch_decode(sequences, skip_special_tokens=True)


class ImageToTextPipeline(_PicturePipeline):
    def __call__(self, inputs: Any = None, images: Any = None, **parameters: Any) -> Any:
        return super().__call__(inputs if images is None else images, **parameters)

    def _sanitize_parameters(
        self, prompt: str | None = None, generate_kwargs: Any = None, timeout: Any = None, **generating: Any
    ) -> tuple[Any, Any, Any]:
        return {"prompt": prompt} if prompt else {}, generating | (generate_kwargs or {}), {}

    def preprocess(self, image: Any, prompt: str | None = None) -> dict[str, Any]:
        kind = self.model.config.model_type
        if prompt is None:
            return self._pixels(image)
        if kind == "pix2struct":  # it reads its prompt off the picture
            return self._pixels(image, header_text=prompt)
        if kind == "vision-encoder-decoder":
            raise ValueError('This model takes no "prompt". Leave it out.')
        words = self.tokenizer(prompt, return_tensors="pt")
        # GIT continues its prompt, so that must not be closed.
        return self._pixels(image) | ({"input_ids": words["input_ids"][:, :-1]} if kind == "git" else dict(words))

    def _forward(self, inputs: dict[str, Any], **options: Any) -> Any:
        return self.model.generate(**inputs, **length_default(self.model) | options)

    def postprocess(self, sequences: Any) -> Any:
        return [{"generated_text": text} for text in self._texts(sequences)]


class VisualQuestionAnsweringPipeline(_PicturePipeline):
    def __call__(self, image: Any, question: Any = None, **parameters: Any) -> Any:
        if question is None:
            return super().__call__(image, **parameters)
        images, questions = (value if isinstance(value, list) else [value] for value in (image, question))
        asked = [{"image": picture, "question": text} for text in questions for picture in images]
        is_several = isinstance(image, list) or isinstance(question, list)
        return super().__call__(asked if is_several else asked[0], **parameters)

    def _sanitize_parameters(self, **parameters: Any) -> tuple[Any, Any, Any]:
        before = {name: parameters[name] for name in ("padding", "truncation") if name in parameters}
        return before, {}, {"top_k": parameters["top_k"]} if parameters.get("top_k") else {}

    def preprocess(self, asked: dict[str, Any], **tokenizing: Any) -> dict[str, Any]:
        return {**self.tokenizer(asked["question"], return_tensors="pt", **tokenizing), **self._pixels(asked["image"])}

    def _forward(self, inputs: dict[str, Any]) -> Any:
        if self.model.can_generate():
            return self.model.generate(**inputs, **length_default(self.model))
        return self.model(**inputs).logits

    def postprocess(self, outputs: Any, top_k: int = 5) -> Any:
        if self.model.can_generate():
            return [{"answer": text.strip()} for text in self._texts(outputs)]
        scores = outputs[0].float().sigmoid().tolist()
        names = self.model.config.id2label
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[:top_k]
        return [{"score": scores[index], "answer": names[index]} for index in best]


class ImageToImagePipeline(_PicturePipeline):
    _load_tokenizer = False

    def _sanitize_parameters(self, timeout: Any = None) -> tuple[Any, Any, Any]:
        return {}, {}, {}

    def preprocess(self, image: Any) -> dict[str, Any]:
        return self._pixels(image)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        return self.model(**inputs).reconstruction

    def postprocess(self, planes: Any) -> Image.Image:
        return Image.fromarray((planes[0].float().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy())
