# Include from .gitlab-ci.yml in the repository under test. docs/ci.md lists what to set.
# A merge request runs the pre-merge gate, and a schedule runs the nightly. The devices and the
# lease folder are given to a job by its runner: see runner.toml.
spec:
  inputs:
    stage:
      # Only .pre and .post exist in every project, and GitLab creates no pipeline of those alone.
      description: The stage of the jobs on devices. It must be among the project's stages.
      default: test
---
.vhil:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      variables:
        VHIL_TIER: premerge
        VHIL_CI_BASE: $CI_MERGE_REQUEST_DIFF_BASE_SHA
        COVERAGE_POLICY: pull
    - if: $CI_PIPELINE_SOURCE == "schedule"
      variables: {VHIL_TIER: nightly, COVERAGE_POLICY: push}

.vhil-run:
  extends: .vhil
  stage: $[[ inputs.stage ]]
  timeout: 5h
  variables:
    GIT_DEPTH: "0"
    VHIL_CI_COVERAGE: reports/coverage
    # GitLab does the retrying, since it may find another machine.
    VHIL_CI_ATTEMPTS: "1"
    # Without it, runners before 19.1 report every failure as exit code 1, which is never retried.
    FF_USE_NEW_BASH_EVAL_STRATEGY: "true"
  before_script:
    - git config --global --add safe.directory "$PWD"
    - git clone --depth 1 "$VHIL_GIT_URL" .vhil
    - .vhil/scripts/ci-cann pip install --no-deps --no-build-isolation .
    - pip install ./.vhil
  after_script:
    - mkdir -p reports/outcomes
    - echo "$CI_JOB_STATUS" > "reports/outcomes/$CI_PIPELINE_ID-$CI_JOB_NAME_SLUG"
  cache:
    # The gate is given only the last try's artifacts, so each try hands on those before it.
    - key: vhil-attempts-$CI_PIPELINE_ID-$CI_JOB_NAME_SLUG
      paths: [reports/ci]
      when: always
    - key: vhil-coverage-$CI_JOB_NAME_SLUG
      paths: [reports/coverage/*/*/run.json, reports/coverage/*/*/coverage-*]
      policy: $COVERAGE_POLICY
      unprotect: true
      when: always
  retry:
    max: 1
    exit_codes: 75
  artifacts:
    when: always
    paths: [reports/ci, reports/outcomes]

vhil-cuda:
  extends: .vhil-run
  tags: [cuda]
  image: {name: $VHIL_CUDA_IMAGE, entrypoint: [""]}
  script: .vhil/scripts/ci-run "$VHIL_TIER" cuda

vhil-ascend:
  extends: .vhil-run
  tags: [ascend]
  image: {name: $VHIL_ASCEND_IMAGE, entrypoint: [""]}
  script: .vhil/scripts/ci-cann .vhil/scripts/ci-run "$VHIL_TIER" ascend

vhil-gate:
  # A later stage rather than `needs`, so that it takes the runs of failed jobs too.
  stage: .post
  dependencies: [vhil-cuda, vhil-ascend]
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      when: always
      variables: {VHIL_TIER: premerge, HISTORY_POLICY: pull}
    - if: $CI_PIPELINE_SOURCE == "schedule"
      when: always
      variables: {VHIL_TIER: nightly, HISTORY_POLICY: pull-push}
  image: python:3.12
  cache:
    key: vhil-history
    paths: [reports/history]
    policy: $HISTORY_POLICY
    unprotect: true
    when: always
  before_script:
    - git clone --depth 1 "$VHIL_GIT_URL" .vhil
    - pip install ./.vhil
    - export VHIL_CI_OUTCOMES="$(cat reports/outcomes/"$CI_PIPELINE_ID"-* || echo unknown)"
  script: .vhil/scripts/ci-gate "$VHIL_TIER" cuda ascend
  after_script:
    - if [ "$VHIL_TIER" = nightly ]; then VHIL_CI_LINK=$CI_JOB_URL .vhil/scripts/ci-notify; fi
  artifacts:
    when: always
    paths: [reports/gate]
    reports:
      junit: reports/gate/*/junit.xml
