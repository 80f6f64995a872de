"""Many LoRA adapters on one base model, chosen for each request. The base's own weights never change."""
