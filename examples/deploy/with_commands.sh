#!/bin/sh
# ROLE=... with_commands.sh [--dry-run]: a Hub model with a script, on one to four instances.
set -eu
sagemaker-hf deploy distilbert/distilbert-base-uncased-finetuned-sst-2-english \
  --code "$(dirname "$0")/../postprocess-only/code" --name reviews --role "$ROLE" \
  --instance-type ml.c7i.xlarge --max-instances 4 --precision half "$@"
[ "${1:-}" != --dry-run ] || exit 0

trap 'sagemaker-hf delete reviews' EXIT
sagemaker-hf invoke --endpoint reviews "The soup was lovely."
