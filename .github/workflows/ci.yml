name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    # tests/devices/make_runtimes.sh needs root on x86-64 Debian 12.
    container:
      image: python:3.11-bookworm
      # Some tests kill processes, which an init must then reap. Chromium needs more shared memory than the default.
      options: --init --shm-size=1g
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout
          persist-credentials: false
      - name: Let root use the checkout, which another user owns
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          git config --global --add safe.directory "$GITHUB_WORKSPACE/.git"
      - run: .ci/run
