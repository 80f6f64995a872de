from transformers import AutoModelForCausalLM, AutoTokenizer


def model_fn(model_dir):
    return AutoModelForCausalLM.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)


def predict_fn(data, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    inputs = tokenizer(data["inputs"], return_tensors="pt")
    ids = model.generate(**inputs, **data["parameters"])
    return [{"generated_text": tokenizer.decode(ids[0], skip_special_tokens=True)}]
