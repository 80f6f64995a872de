"""Question answering on TensorFlow, with the model called by hand. Needs the `tensorflow` extra.

sagemaker-hf serve distilbert/distilbert-base-cased-distilled-squad --code examples/tensorflow-question-answering/code
"""

import tensorflow as tf
from transformers import AutoTokenizer, TFAutoModelForQuestionAnswering


def load_fn(model_dir):
    return TFAutoModelForQuestionAnswering.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(processed_data, model):
    network, tokenizer = model
    asked = processed_data["inputs"]
    encoded = tokenizer(asked["question"], asked["context"], truncation="only_second", return_tensors="tf")
    outputs = network(encoded)
    start = int(tf.argmax(outputs.start_logits[0]))
    end = start + int(tf.argmax(outputs.end_logits[0, start:]))
    return tokenizer.decode(encoded["input_ids"][0, start : end + 1], skip_special_tokens=True)
