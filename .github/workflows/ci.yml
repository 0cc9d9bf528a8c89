name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-22.04, python: "3.11.0", targets: oldest}
          - {os: ubuntu-24.04, python: "3.11", targets: test oldest-trainer docs TORCH=2.13.0}
          - {os: ubuntu-24.04, python: "3.14", targets: test TORCH=2.16.0}
    env:
      # Ray, torchrun and several ranks run in a network namespace. Without one they fail.
      BATCHLINE_NAMESPACES: required
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Allow user namespaces
        run: sudo sysctl --ignore -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.targets }}

  systems:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install ".[torch]" hypothesis pytest pytest-timeout
      - run: python -m pytest tests/platforms tests/test_generators.py tests/torch/test_parity.py

  wheels:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
      - if: matrix.os == 'ubuntu-24.04'
        run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist
