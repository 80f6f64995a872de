#!/bin/sh
# Becomes the command, so that SageMaker's SIGTERM reaches it.
set -eu

# Newer SageMaker hosts mount no CUDA compat libraries. The image's own are right only for a driver older than they are.
compat=${CUDA_COMPAT_DIR:-/usr/local/cuda/compat}
driver_file=${NVIDIA_VERSION_FILE:-/proc/driver/nvidia/version}
if [ -e "$compat/libcuda.so.1" ] && [ -r "$driver_file" ]; then
  offered=$(basename "$(readlink -f "$compat/libcuda.so.1")" | cut -d. -f3-)
  driver=$(grep -oE '[0-9]{3}\.[0-9]+(\.[0-9]+)?' "$driver_file" | head -n 1)
  if [ "$driver" != "$offered" ] && [ "$(printf '%s\n' "$driver" "$offered" | sort -V | head -n 1)" = "$driver" ]; then
    export LD_LIBRARY_PATH="$compat${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  fi
fi

# On SageMaker, /tmp is the large volume. A cache that was named, or that came with the image, stays where it is.
caches=${TMPDIR:-/tmp}/caches-$(id -u)
[ -d "${XDG_CACHE_HOME:-${HOME:-}/.cache}/huggingface" ] || export HF_HOME="${HF_HOME:-$caches/huggingface}"
[ -d "${HOME:-}/.cache/sagemaker-hf" ] || export SAGEMAKER_HF_CACHE="${SAGEMAKER_HF_CACHE:-$caches/sagemaker-hf}"
[ -d "${HOME:-}/.triton" ] || export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$caches/triton}"

exec "$@"
