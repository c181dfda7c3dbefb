name: matrix

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu

jobs:
  run:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        backend: [ort-cpu, onnx-tf, torch, checker, reference]
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install nox
      - run: nox -s "$BACKEND" -- --shard "$SHARD/2"
        env:
          BACKEND: ${{ matrix.backend }}
          SHARD: ${{ matrix.shard }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: records-${{ matrix.backend }}-${{ matrix.shard }}
          path: reports/*/results.jsonl

  # A shard that failed or never ran shows here as a reason not to ship.
  qualify:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/download-artifact@v8
        with:
          pattern: records-*
          path: shards
      - run: pip install nox
      - run: nox -s report -- shards
      - run: nox -s qualify -- --records shards
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: evidence
          path: reports/qualification
