# shellcheck shell=bash disable=SC2034
# What ci-run and ci-gate share. Paths are relative to the job's folder.

all_runs=reports/ci
history=${VHIL_CI_HISTORY:-reports/history}
# A runner's own vhil sits beside the stack that it is to test.
vhil=$(command -v vhil || echo "$(dirname "${BASH_SOURCE[0]}")/vhil")
commit=$(git rev-parse --verify --quiet HEAD 2>/dev/null || true)

# A pipeline's runs have a folder of their own, so what an old workspace holds is never among them.
# `try` grows with each retry of a job by the service.
pipeline='' try=''
if [[ -n ${GITHUB_RUN_ID:-} ]]; then
    pipeline=$GITHUB_RUN_ID-${GITHUB_SHA:-} try=${GITHUB_RUN_ATTEMPT:-1}
elif [[ -n ${BUILDKITE_BUILD_ID:-} ]]; then
    # Without the commit, which a scheduled build calls HEAD until its first checkout.
    pipeline=$BUILDKITE_BUILD_ID try=${BUILDKITE_RETRY_COUNT:-0}
elif [[ -n ${CI_PIPELINE_ID:-} ]]; then
    pipeline=$CI_PIPELINE_ID-${CI_COMMIT_SHA:-} try=${CI_JOB_ID:-1}
fi
runs=$all_runs${pipeline:+/pipeline-${pipeline//[^A-Za-z0-9._-]/_}}

# One line behind our own name. A service obeys what starts a line, and GitHub ##[ anywhere in it.
say() {
    local text=${1//[[:cntrl:]]/ }
    printf '%s: %s\n' "${0##*/}" "${text//'##['/'## ['}" >&2
}

# Runs a tool whose complaints may quote a user's text.
or_refuse() {
    local said
    if ! said=$("$@" 2>&1); then
        say "$said"
        exit 2
    fi
}

# As vhil names it: a profile given by its path is called after its file, once links are followed.
# The gate's job may not have that file.
target_name() {
    local name=$1 path=${1/#'~/'/${HOME:-}/}
    if [[ $1 == */* || $1 == *.toml || -f $1 ]]; then
        [[ ! -L $path ]] || path=$(realpath -m -- "$path")
        name=${path##*/}
        [[ $name != ?*.?* ]] || name=${name%.*}
    fi
    printf '%s' "$name"
}

holds_a_run() {
    [[ -d $1 && -n $(find "$1/" -name run.json -print -quit 2>/dev/null) ]]
}

check_usage() {
    if [[ $# -lt 2 || ! $1 =~ ^(premerge|nightly)$ || -z $2 || $2 == -* ]]; then
        sed -n '2,/^$/s/^# \{0,1\}//p' "$0" >&2
        exit 2
    fi
}
