# Copy to .github/workflows/ in the repository under test. docs/ci.md lists what to set.
# Replace each WRITE-...-HERE, since a fork's pull request gets no variables. Left as it is, it
# stops the job; an empty image could run the job on the runner's host.
name: vhil pre-merge

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: vhil-premerge-${{ github.ref }}
  cancel-in-progress: true

jobs:
  run:
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: cuda
            image: ${{ vars.VHIL_CUDA_IMAGE || 'WRITE-THE-CUDA-IMAGE-HERE' }}
            devices: --gpus all
          - target: ascend
            image: ${{ vars.VHIL_ASCEND_IMAGE || 'WRITE-THE-ASCEND-IMAGE-HERE' }}
            # A chip goes to one container at a time, so each runner names its own in its .env file.
            devices: --runtime ascend --env ASCEND_VISIBLE_DEVICES
    name: ${{ matrix.target }}
    runs-on: [self-hosted, "${{ matrix.target }}"]
    timeout-minutes: 90
    container:
      image: ${{ matrix.image }}
      options: ${{ matrix.devices }} --init --shm-size 16g
      volumes:
        - /tmp/vhil-leases:/tmp/vhil-leases
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.VHIL_REPOSITORY || 'WRITE-VHILS-REPOSITORY-HERE' }}
          token: ${{ secrets.VHIL_TOKEN || github.token }}
          path: .vhil
          persist-credentials: false
      - name: Install the commit under test, and vhil
        run: |
          git config --global --add safe.directory "$PWD"
          .vhil/scripts/ci-cann pip install --no-deps --no-build-isolation .
          pip install ./.vhil
      - name: Fetch the last nightly's coverage
        uses: actions/cache/restore@v4
        with:
          path: |
            reports/coverage/*/*/run.json
            reports/coverage/*/*/coverage-*
          key: vhil-coverage-${{ matrix.target }}-
          restore-keys: vhil-coverage-${{ matrix.target }}-
      - run: .vhil/scripts/ci-cann .vhil/scripts/ci-run premerge ${{ matrix.target }}
        env:
          VHIL_CI_BASE: ${{ github.event.pull_request.base.sha }}
          VHIL_CI_COVERAGE: reports/coverage
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: vhil-run-${{ matrix.target }}-${{ github.run_attempt }}
          path: reports/ci

  gate:
    needs: run
    # GitHub counts a skipped check as passed, so this one always runs.
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.VHIL_REPOSITORY || 'WRITE-VHILS-REPOSITORY-HERE' }}
          token: ${{ secrets.VHIL_TOKEN || github.token }}
          path: .vhil
          persist-credentials: false
      - run: pipx install ./.vhil
      - name: Fetch the attempts whose artifacts "Re-run all jobs" has dropped
        uses: actions/cache/restore@v4
        with:
          path: reports/ci
          key: vhil-attempts-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: vhil-attempts-${{ github.run_id }}-
      - uses: actions/download-artifact@v4
        with:
          pattern: vhil-run-*
          path: reports/ci
          merge-multiple: true
      - name: Fetch the last nightlies
        uses: actions/cache/restore@v4
        with:
          path: reports/history
          key: vhil-history-
          restore-keys: vhil-history-
      - id: verdict
        run: .vhil/scripts/ci-gate premerge cuda ascend
        env:
          VHIL_CI_OUTCOMES: ${{ needs.run.result }}
      - name: Keep these attempts for a re-run
        uses: actions/cache/save@v4
        if: always() && steps.verdict.outcome != 'success'
        with:
          path: reports/ci
          key: vhil-attempts-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: vhil-report
          path: reports/gate
          overwrite: true
