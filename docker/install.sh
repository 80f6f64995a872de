#!/bin/sh
# install.sh EXTRAS [PIP ARGUMENT...]: what every image needs, on Debian, Ubuntu or Amazon Linux.
# With COMPILER set, also a C compiler and Python's headers.
set -eu
extras=$1
shift

if command -v apt-get >/dev/null; then
  export DEBIAN_FRONTEND=noninteractive
  mkdir -p /usr/share/man/man1 # Java's package fails without it, and slim images have none
  apt-get update -qq
  python=$(command -v python3 >/dev/null || echo python3 python3-venv)
  compiler=${COMPILER:+gcc libc6-dev python3-dev}
  # shellcheck disable=SC2086
  apt-get install -y -qq --no-install-recommends default-jre-headless ca-certificates $python $compiler
  rm -rf /var/lib/apt/lists/*
else
  # shellcheck disable=SC2086
  dnf install -y -q java-17-amazon-corretto-headless ${COMPILER:+gcc python3-devel}
  dnf clean all
fi

# It sees the base image's packages, which is where the Neuron SDK is.
python3 -m venv --system-site-packages /opt/sagemaker-hf
pip="/opt/sagemaker-hf/bin/pip install --no-cache-dir --disable-pip-version-check --constraint ${PINS:-/src/docker/pins.txt}"
[ $# -eq 0 ] || $pip "$@"
$pip "/src[$extras]"
install -m 755 /src/docker/entrypoint.sh /usr/local/bin/entrypoint
