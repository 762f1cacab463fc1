# Copy to .github/workflows/ in the repository under test. docs/ci.md lists what to set.
# Set each variable, or replace its WRITE-...-HERE. Left as it is, that stops the job; an empty
# image could run the job on the runner's host.
name: vhil nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: vhil-nightly

jobs:
  # Fetched once, since every shard must split by the same durations.
  history:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/cache/restore@v4
        with:
          path: reports/history
          key: vhil-history-
          restore-keys: vhil-history-
      - name: Make sure that the first night has something to upload
        run: mkdir -p reports/history && date -u > reports/history/fetched
      - uses: actions/upload-artifact@v4
        with:
          name: vhil-history
          path: reports/history
          overwrite: true

  run:
    needs: history
    strategy:
      fail-fast: false
      matrix:
        target: [cuda, ascend]
        shard: [1, 2]
        include:
          - target: cuda
            image: ${{ vars.VHIL_CUDA_IMAGE || 'WRITE-THE-CUDA-IMAGE-HERE' }}
            devices: --gpus all
          - target: ascend
            image: ${{ vars.VHIL_ASCEND_IMAGE || 'WRITE-THE-ASCEND-IMAGE-HERE' }}
            # A chip goes to one container at a time, so each runner names its own in its .env file.
            devices: --runtime ascend --env ASCEND_VISIBLE_DEVICES
    name: ${{ matrix.target }} ${{ matrix.shard }}/2
    runs-on: [self-hosted, "${{ matrix.target }}"]
    timeout-minutes: 300
    container:
      image: ${{ matrix.image }}
      options: ${{ matrix.devices }} --init --shm-size 16g
      volumes:
        - /tmp/vhil-leases:/tmp/vhil-leases
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.VHIL_REPOSITORY || 'WRITE-VHILS-REPOSITORY-HERE' }}
          token: ${{ secrets.VHIL_TOKEN || github.token }}
          path: .vhil
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: vhil-history
          path: reports/history
      - name: Install the commit under test, and vhil
        run: |
          git config --global --add safe.directory "$PWD"
          .vhil/scripts/ci-cann pip install --no-deps --no-build-isolation .
          pip install ./.vhil
      - run: .vhil/scripts/ci-cann .vhil/scripts/ci-run nightly ${{ matrix.target }}
        env:
          VHIL_CI_SHARD: ${{ matrix.shard }}/2
          VHIL_CI_COVERAGE: reports/coverage
      - name: Keep tonight's coverage for pull requests
        uses: actions/cache/save@v4
        if: ${{ !cancelled() && matrix.shard == 1 }}
        with:
          path: |
            reports/coverage/*/*/run.json
            reports/coverage/*/*/coverage-*
          key: vhil-coverage-${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: vhil-run-${{ matrix.target }}-${{ matrix.shard }}-${{ github.run_attempt }}
          path: reports/ci

  gate:
    needs: run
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
      - uses: actions/download-artifact@v4
        with:
          name: vhil-history
          path: reports/history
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
      - id: verdict
        run: .vhil/scripts/ci-gate nightly cuda ascend
        env:
          VHIL_CI_OUTCOMES: ${{ needs.run.result }}
          VHIL_CI_NIGHTS: ${{ vars.VHIL_CI_NIGHTS || 30 }}
      - name: Tell someone if anything is new
        if: ${{ !cancelled() }}
        run: .vhil/scripts/ci-notify
        env:
          VHIL_CI_WEBHOOK: ${{ secrets.VHIL_CI_WEBHOOK }}
          VHIL_CI_LINK: ${{ github.server_url }}/${{ github.repository }}/actions/runs/${{ github.run_id }}
      - name: Keep these attempts for a re-run
        uses: actions/cache/save@v4
        if: always() && steps.verdict.outcome != 'success'
        with:
          path: reports/ci
          key: vhil-attempts-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Keep tonight as a baseline
        uses: actions/cache/save@v4
        if: always() && steps.verdict.outcome != 'skipped'
        with:
          path: reports/history
          key: vhil-history-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: vhil-report
          path: reports/gate
          overwrite: true
