"""Image encoders, whose forward passes are batched."""

from typing import Any

from PIL import Image

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.checking.samples import image_rows
from sagemaker_hf_inference.tasks import weights
from sagemaker_hf_inference.tasks.base import Call, each_input
from sagemaker_hf_inference.tasks.batched import BatchedTask, Item, Plan
from sagemaker_hf_inference.tasks.media.base import ImageTask


class ImageEncoder(ImageTask, BatchedTask):
    def built_in_samples(self) -> list[Arrays]:
        return image_rows(self.model.image_processor)

    def estimate(self, call: Call, budget: Budget) -> None:
        super().estimate(call, budget)
        if call.parameters.get("pool") and weights.has_untrained_pooler(self.model.model):
            raise InferenceError('The model was saved without a pooler, so "pool" would give noise. Leave it out.')
        if self.batches and self.kind == "ImageFeatureExtraction" and not call.parameters.get("pool"):
            numbers = self.count_outputs(self.engine.signature.outputs[0], 1)
            budget.spend_answer(numbers=len(each_input(call.inputs)) * numbers)

    def plan(self, call: Call) -> Plan:
        call = self.decoded(call)
        before, after = self.split_parameters(call.parameters)

        resizes = bool(call.parameters.get("image_processor_kwargs")) and not self.engine.takes_any_shape

        def finish(outputs: list[Arrays]) -> Any:
            from transformers.utils import ModelOutput  # it can be indexed by position too

            return self.model.postprocess(ModelOutput(self.as_tensors(outputs[0])), **after)

        def item_for(image: Any) -> Item:
            if not isinstance(image, Image.Image):
                raise self.wrong_input(image)
            row = self.row_of(self.model.preprocess(image, **before))
            if any(row[name].shape != shape for name, shape in self.engine.signature.shapes.items()) and resizes:
                raise InferenceError('The model takes images of one size. Leave out "image_processor_kwargs".')
            return Item([row], finish)

        return Plan.of(call.inputs, item_for)
