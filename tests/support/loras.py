"""LoRA adapters as if they had been trained, and peft's own answers with them. Both come from the reference."""

from pathlib import Path

from tests.support import reference


def _on_base(base, class_name, labels):
    import transformers

    options = {"id2label": dict(enumerate(labels)), "ignore_mismatched_sizes": True} if labels else {}
    return getattr(transformers, class_name).from_pretrained(base, **options)


def _class_of(base):
    import json

    return json.loads(Path(base, "config.json").read_text())["architectures"][0]


def _train(base, folder, seed, labels, by, class_name, kind, options):
    import peft
    import torch

    torch.manual_seed(seed)
    model = _on_base(base, class_name or _class_of(base), labels)
    adapted = peft.get_peft_model(model, getattr(peft, kind)(**options))
    with torch.no_grad():
        for weight in [one for one in adapted.parameters() if one.requires_grad]:
            weight.add_(torch.randn_like(weight) * by)
    adapted.save_pretrained(folder)
    if labels:
        model.config.save_pretrained(folder)


def train(base, folder, seed=0, labels=None, by=0.1, class_name=None, kind="LoraConfig", **options):
    reference.run(_train, str(base), str(folder), seed, labels, by, class_name, kind, options)
    return folder


def with_peft(base, adapter=None, class_name=None):
    """In the reference's process: the base, with peft's layers in it."""
    import json

    import peft

    saved = Path(adapter or base, "config.json")
    labels = json.loads(saved.read_text()).get("id2label") if adapter and saved.exists() else None
    model = _on_base(base, class_name or _class_of(base), labels and list(labels.values()))
    return (peft.PeftModel.from_pretrained(model, adapter).get_base_model() if adapter else model).eval()


def outputs_of(base, adapter, rows, name):
    """One output of the model for each row."""

    def run():
        import torch

        model = with_peft(base, adapter and str(adapter))
        with torch.no_grad():
            return [model(**{k: torch.from_numpy(v)[None] for k, v in row.items()})[name][0].numpy() for row in rows]

    return reference.run(run)


def answers_of(base, adapter, task, inputs, class_name=None, **parameters):
    """The pipeline's answer for each input."""

    def run():
        import transformers

        model = with_peft(base, adapter and str(adapter), class_name)
        pipeline = transformers.pipeline(task, model, tokenizer=transformers.AutoTokenizer.from_pretrained(base))
        return [pipeline(one, **parameters) for one in inputs]

    return reference.run(run)
