# shellcheck shell=bash disable=SC2034
# What ci-run and ci-gate share. Paths are relative to the job's folder.

runs=reports/ci
history=${VHIL_CI_HISTORY:-reports/history}
# A runner's own vhil sits beside the stack that it is to test.
vhil=$(command -v vhil || echo "$(dirname "${BASH_SOURCE[0]}")/vhil")

has_history() {
    [[ -d $history && -n $(find "$history/" -name run.json -print -quit) ]]
}

check_usage() {
    if [[ $# -lt 2 || ! $1 =~ ^(premerge|nightly)$ || -z $2 || $2 == -* ]]; then
        sed -n '2,/^$/s/^# \{0,1\}//p' "$0" >&2
        exit 2
    fi
}
