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

exec "$@"
