#!/bin/sh
# archive.sh TRACED_DIR STORE: make STORE/paraphrase.mar from what ../fixed-shape/compile.py wrote for a
# BERT classifier that was fine-tuned on paraphrases. Then:
#   sagemaker-hf serve --model-store STORE --management-port 8081
#   curl -X POST 'localhost:8081/models?url=paraphrase.mar&batch_size=6&initial_workers=4&max_batch_delay=5000'
#   curl localhost:8080/predictions/paraphrase -d '{"seq_0": "It rains.", "seq_1": "Rain is falling."}'
set -eu
mkdir -p "$2"
torch-model-archiver --model-name paraphrase --version 1.0 --serialized-file "$1/traced.pt" \
  --extra-files "$1/tokenizer.json" --handler "$(dirname "$0")/handler.py" --export-path "$2" --force
