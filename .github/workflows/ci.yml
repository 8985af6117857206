name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  # A new release brings new lints, so it is taken up in a commit of its own.
  RUST: 1.95.0

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      # Without an environment to create, this only puts micromamba on the PATH.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup default "$RUST"
      - run: .ci/run

  metal:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - run: rustup default "$RUST"
      - run: cargo build --locked --release --bin flatmul
      - run: target/release/flatmul devices
      - run: target/release/flatmul test --device wgpu

  # The binding uses Python's stable ABI, so one wheel for each platform serves every version of Python.
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUST }}
          target: ${{ matrix.target }}
          manylinux: auto
          args: --release --out dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.target }}
          path: dist
