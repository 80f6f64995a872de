"""A pipeline called in predict_fn, as it commonly is on AWS's toolkit. Both it and we run this file unchanged."""

from transformers import pipeline


def model_fn(model_dir):
    return pipeline("text-classification", model_dir)


def predict_fn(data, classifier):
    return classifier(data["inputs"], truncation=True)
