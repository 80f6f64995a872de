"""Train two small LoRA adapters on one base model, and save all three as one model folder. It takes a few seconds.

python examples/adapters/train.py tenants
sagemaker-hf serve tenants
curl localhost:8080/invocations -d '{"inputs": "I was charged twice.", "parameters": {"adapter_id": "shop"}}'
curl localhost:8080/invocations -d '{"inputs": "My tooth aches."}' -H 'X-Amzn-SageMaker-Adapter-Identifier: clinic'
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

BASE = "sentence-transformers/all-MiniLM-L6-v2"
TENANTS = {
    "shop": {
        "billing": ["You took the money two times.", "My invoice is wrong.", "When will the refund reach my card?"],
        "delivery": ["The parcel has not come.", "Where is my order?", "The courier left it in the rain."],
    },
    "clinic": {
        "dentist": ["I have chipped a tooth.", "My gums bleed.", "A filling has come out."],
        "optician": ["I need new glasses.", "My sight is blurred.", "My eyes are sore from the lenses."],
        "reception": ["When do you open?", "Please move my appointment.", "Is there a car park?"],
    },
}


def train(base: Path, examples: dict[str, list[str]], output: Path) -> None:
    model = AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(examples)))
    adapted = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))
    texts = [text for some in examples.values() for text in some]
    labels = torch.tensor([number for number, some in enumerate(examples.values()) for _ in some])
    batch = AutoTokenizer.from_pretrained(base)(texts, padding=True, return_tensors="pt")
    optimizer = torch.optim.AdamW([one for one in adapted.parameters() if one.requires_grad], lr=5e-3)
    for _ in range(15):
        adapted(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    adapted.save_pretrained(output)
    model.config.save_pretrained(output)  # for the labels' names, which peft does not save


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    AutoModel.from_pretrained(BASE).save_pretrained(folder)
    AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)
    for name, examples in TENANTS.items():
        train(folder, examples, folder / "adapters" / name)
