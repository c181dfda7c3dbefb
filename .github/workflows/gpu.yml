# For a self-hosted runner that has an NVIDIA GPU and the label `gpu`; see docs/gpu.md.
# No pull request starts it, since that would run a stranger's code on your machine.
name: gpu

on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  run:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        backend: [ort-cuda, torch-cuda]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: nvidia-smi
      - run: pip install nox
      - run: nox -s "$BACKEND"
        env:
          BACKEND: ${{ matrix.backend }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: records-${{ matrix.backend }}
          path: reports/*/results.jsonl
