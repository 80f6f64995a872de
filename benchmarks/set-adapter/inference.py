"""A peft script as people write it: load every adapter, and switch for each request."""

import os

from peft import PeftModel
from transformers import pipeline


def model_fn(model_dir):
    classifier, folder = pipeline("text-classification", model_dir), os.path.join(model_dir, "adapters")
    first, *others = os.listdir(folder)
    adapted = PeftModel.from_pretrained(classifier.model, os.path.join(folder, first), first)
    for name in others:
        adapted.load_adapter(os.path.join(folder, name), name)
    return adapted.eval(), classifier


def predict_fn(data, model):
    adapted, classifier = model
    adapted.set_adapter(data["parameters"]["adapter_id"])
    return classifier(data["inputs"])
