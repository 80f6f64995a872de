"""Image encoders, whose forward passes are batched."""

from typing import Any

from PIL import Image

from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.samples import image_rows
from sagemaker_hf_inference.tasks.base import Call, check_count
from sagemaker_hf_inference.tasks.batched import BatchedTask, Item, Plan
from sagemaker_hf_inference.tasks.media import ImageTask


class ImageEncoder(ImageTask, BatchedTask):
    def built_in_samples(self) -> list[Arrays]:
        return image_rows(self.model.image_processor)

    def plan(self, call: Call) -> Plan:
        check_count(call.parameters, "top_k")
        before, after = self.split_parameters(call.parameters)

        def finish(outputs: list[Arrays]) -> Any:
            from transformers.utils import ModelOutput  # it can be indexed by position too

            return self.model.postprocess(ModelOutput(self.as_tensors(outputs[0])), **after)

        def item_for(image: Any) -> Item:
            if not isinstance(image, Image.Image):
                raise self.misfit(image)
            return Item([self.row_of(self.model.preprocess(image, **before))], finish)

        return Plan.of(call.inputs, item_for)
