# Copy to .github/workflows/ to run the whole suite on a runner with an NVIDIA GPU.
name: GPU tests

# Not on pull requests, which would let anyone run code on your machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# One run at a time has the card.
concurrency:
  group: gpu-tests

jobs:
  pytest:
    runs-on: [self-hosted, linux]  # add the label of your GPU runners
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Show the GPU
        run: nvidia-smi
      - name: Test
        run: make test-all ARGS="--require-gpu --junitxml=report.xml"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: pytest-report
          path: report.xml
