name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        job: ["", environments]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run ${{ matrix.job }}
        env:
          # The torch on PyPI brings gigabytes of CUDA, for which a runner has no room.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
