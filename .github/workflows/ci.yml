name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    # The runner has make, gcc, git and openssl. .ci/run installs the linters.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          check-latest: true
          # The builds of Kubernetes take gigabytes, and .ci/run is meant to start from nothing.
          cache: false
      # The emulator needs no Google account.
      - uses: google-github-actions/setup-gcloud@v3
        with:
          install_components: cloud-spanner-emulator
      - run: .ci/run

  # `make test` must also pass on a machine that has only Go and make.
  on-the-fake:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          check-latest: true
          cache: false
      - run: make test WITHOUT='emulator race openssl git'
