"""Answer a question with the words of a context. Whatever load_fn returns is the `model` of predict_fn."""

from typing import Any

import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer


def load_fn(model_dir: str) -> tuple[Any, Any]:
    return AutoModelForQuestionAnswering.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(processed_data: dict[str, Any], model: tuple[Any, Any]) -> str:
    network, tokenizer = model
    question, context = processed_data["inputs"]["question"], processed_data["inputs"]["context"]
    encoded = tokenizer(question, context, truncation="only_second", return_tensors="pt")
    with torch.no_grad():
        output = network(input_ids=encoded["input_ids"], attention_mask=encoded["attention_mask"])
    start = int(output.start_logits[0].argmax())
    end = start + int(output.end_logits[0, start:].argmax())
    return tokenizer.decode(encoded["input_ids"][0, start : end + 1], skip_special_tokens=True)
