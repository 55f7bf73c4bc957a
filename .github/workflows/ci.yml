name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        stages: [default, lint docs slow, transformers lowest newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
            3.13
      - run: .ci/run ${{ matrix.stages }}
        env:
          # PyTorch's CPU build is several GB smaller than its default one.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
