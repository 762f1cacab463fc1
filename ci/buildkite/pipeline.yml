# Copy to .buildkite/ in the repository under test. docs/ci.md lists what to set.
# A build is a pre-merge gate, unless its schedule sets VHIL_TIER=nightly.
env:
  # Buildkite does the retrying, since it may find another machine.
  VHIL_CI_ATTEMPTS: "1"
  # On each agent's host. One that has run no nightly selects by the path map.
  VHIL_CI_COVERAGE: /var/lib/vhil/coverage

steps:
  - label: vhil cuda
    key: vhil-cuda
    agents: {queue: cuda}
    env: {VHIL_CI_TARGET: cuda}
    command: &run |
      git config --global --add safe.directory "$$PWD"
      git clone --depth 1 "$$VHIL_GIT_URL" .vhil
      .vhil/scripts/ci-cann pip install --no-deps --no-build-isolation .
      pip install ./.vhil
      export VHIL_CI_BASE="$${BUILDKITE_PULL_REQUEST_BASE_BRANCH:+origin/$$BUILDKITE_PULL_REQUEST_BASE_BRANCH}"
      exec .vhil/scripts/ci-cann .vhil/scripts/ci-run "${VHIL_TIER:-premerge}" "$$VHIL_CI_TARGET"
    plugins:
      - docker#v5.12.0:
          image: $VHIL_CUDA_IMAGE
          # vLLM's image would start its server. Once the entrypoint is set, the plugin adds no shell.
          entrypoint: ""
          shell: &shell [/bin/sh, -e, -c]
          # Read when the job runs, since the build's page would show a token that was interpolated.
          environment: [VHIL_GIT_URL]
          gpus: all
          shm-size: 16g
          propagate-environment: true
          chown: true
          volumes: &leases
            - /tmp/vhil-leases:/tmp/vhil-leases
            - /var/lib/vhil/coverage:/var/lib/vhil/coverage
    retry: &retry
      automatic:
        - {exit_status: 75, limit: 1}
    timeout_in_minutes: 300
    artifact_paths: reports/ci/**/*

  - label: vhil ascend
    key: vhil-ascend
    agents: {queue: ascend}
    env: {VHIL_CI_TARGET: ascend}
    command: *run
    plugins:
      - docker#v5.12.0:
          image: $VHIL_ASCEND_IMAGE
          entrypoint: ""
          shell: *shell
          runtime: ascend
          # A chip goes to one container at a time, so each agent names its own in its environment.
          environment: [VHIL_GIT_URL, ASCEND_VISIBLE_DEVICES]
          shm-size: 16g
          propagate-environment: true
          chown: true
          volumes: *leases
    retry: *retry
    timeout_in_minutes: 300
    artifact_paths: reports/ci/**/*

  - label: vhil gate
    depends_on: [vhil-cuda, vhil-ascend]
    allow_dependency_failure: true
    # The nightlies are kept on this queue's one host.
    agents: {queue: vhil-gate}
    env: {VHIL_CI_HISTORY: /var/lib/vhil/history}
    command: |
      git clone --depth 1 "$$VHIL_GIT_URL" .vhil
      python3 -m venv .vhil/.gate
      .vhil/.gate/bin/pip install ./.vhil
      buildkite-agent artifact download --include-retried-jobs "reports/ci/*" .
      VHIL_CI_OUTCOMES=
      for step in vhil-cuda vhil-ascend; do
        outcome=$$(buildkite-agent step get outcome --step "$$step")
        VHIL_CI_OUTCOMES="$$VHIL_CI_OUTCOMES $${outcome:-unknown}"
      done
      export VHIL_CI_OUTCOMES
      status=0
      PATH="$$PWD/.vhil/.gate/bin:$$PATH" .vhil/scripts/ci-gate "${VHIL_TIER:-premerge}" cuda ascend || status=$$?
      if [ -f reports/gate/summary.md ]; then
        buildkite-agent annotate --context vhil < reports/gate/summary.md
      fi
      if [ "${VHIL_TIER:-premerge}" = nightly ]; then
        VHIL_CI_LINK="$$BUILDKITE_BUILD_URL" .vhil/scripts/ci-notify || status=$$((status ? status : 1))
      fi
      exit "$$status"
    artifact_paths: reports/gate/**/*
