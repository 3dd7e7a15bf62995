# `make lint`, and `make test` in its two parts, on ordinary runners.
# Optional repository variable TORCH_INDEX_URL: an index of CPU builds of torch, which install faster.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        # One environment per job: two CUDA builds of torch would not fit a runner's disk.
        target: [lint, test-stack-5, test-stack-4.55]
    env:
      TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Cache the test models
        if: matrix.target != 'lint'
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ matrix.target }}-${{ hashFiles('tests/**/*.py') }}
          restore-keys: models-
      - name: Install espeak-ng, for the Whisper tests
        if: matrix.target != 'lint'
        run: command -v espeak-ng || { sudo apt-get update -qq && sudo apt-get install -y -qq espeak-ng; }
      - run: make ${{ matrix.target }}
