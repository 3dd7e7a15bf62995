# `make test-hpu` on a real card. Skipped until both repository variables are set:
#   GAUDI_RUNNER  the label of a self-hosted runner with a Gaudi and the habana container runtime
#   GAUDI_IMAGE   the full name of Intel's pytorch-installer image that matches that runner's driver
#                 (not pytorch-upstream-installer, which has no lazy mode and so no HPU graphs)
# A fork can edit this file in its pull request, so also require approval for outside contributors' runs.
name: Gaudi

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test-hpu:
    # Code from a fork never runs on the self-hosted machine.
    if: >-
      vars.GAUDI_RUNNER != '' && vars.GAUDI_IMAGE != '' &&
      (github.event_name != 'pull_request' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, "${{ vars.GAUDI_RUNNER }}"]
    timeout-minutes: 180
    container:
      image: ${{ vars.GAUDI_IMAGE }}
      options: >-
        --runtime=habana --cap-add=sys_nice --shm-size=64G
        --env HABANA_VISIBLE_DEVICES --env HABANA_VISIBLE_MODULES
      env:
        OMPI_MCA_btl_vader_single_copy_mechanism: none
    steps:
      - run: hl-smi
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install espeak-ng, for the Whisper tests, and venv
        run: apt-get update -qq && apt-get install -y -qq espeak-ng make python3-venv
      - run: make test-hpu
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gaudi-reports
          path: reports/
          if-no-files-found: ignore
