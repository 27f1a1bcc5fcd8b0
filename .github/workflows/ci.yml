# NOT YET RUN: actionlint accepts this file, but it has never run on GitHub, and the tests have
# never run on macOS or Windows.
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
  linux:
    # This image has Chromium and Chrome. Where neither is, `.ci/run` installs Debian's Chromium.
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # PyPI's torch for Linux brings several GB of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt --editable '.[dev,tensorboard,wandb]'
      - run: python -m smallforge doctor
      - if: ${{ !cancelled() }}
        # llama.cpp and a browser are provided on Linux alone, so their tests may skip here.
        run: CI=false python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
        env:
          PYTHONUTF8: "1" # the tests write their own files without naming an encoding
