import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from vhil.core.locations import lease_dir
from vhil.core.toml import read_toml

ROOT = Path(__file__).parents[2]
CI = ROOT / "ci"
WORKFLOWS = sorted(CI.glob("github/vhil-*.yml"))
RECIPES = [*WORKFLOWS, CI / "buildkite" / "pipeline.yml", CI / "gitlab" / "vhil.gitlab-ci.yml"]
CHIPS = "ASCEND_VISIBLE_DEVICES"


def gitlab_jobs(**inputs):
    header, body = (CI / "gitlab" / "vhil.gitlab-ci.yml").read_text().split("\n---\n")
    for name, spec in yaml.safe_load(header)["spec"]["inputs"].items():
        body = body.replace(f"$[[ inputs.{name} ]]", inputs.get(name, spec["default"]))
    return yaml.safe_load(body)


@pytest.fixture
def lease_mount(monkeypatch):
    monkeypatch.delenv("VHIL_LEASE_DIR", raising=False)
    return f"{lease_dir()}:{lease_dir()}"


@pytest.mark.parametrize(
    "command",
    [
        ["actionlint", "-config-file", CI / "github" / "actionlint.yaml", *WORKFLOWS],
        ["shellcheck", "-x", *(s for s in ROOT.glob("scripts/ci-*") if s.name != "ci-notify")],
    ],
    ids=lambda command: command[0],
)
def test_the_linter_finds_nothing(command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")

    linted = subprocess.run(command, capture_output=True, text=True)

    assert linted.returncode == 0, linted.stdout + linted.stderr


@pytest.mark.parametrize("tier", ["premerge", "nightly"])
def test_github(tier, lease_mount):
    jobs = yaml.safe_load((CI / "github" / f"vhil-{tier}.yml").read_text())["jobs"]
    run, gate = jobs["run"], jobs["gate"]
    targets = " ".join(each["target"] for each in run["strategy"]["matrix"]["include"])

    assert lease_mount in run["container"]["volumes"]
    assert gate["if"] == run["steps"][-1]["if"] == gate["steps"][-1]["if"] == "always()"
    assert f".vhil/scripts/ci-gate {tier} {targets}" in [step.get("run") for step in gate["steps"]]


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow.name)
def test_no_image_or_repository_is_empty_where_github_gives_no_variables(workflow):
    settings = re.findall(r"\$\{\{ vars\.(?!VHIL_CI_NIGHTS)\w+(.*)\}\}", workflow.read_text())

    assert settings
    # Capitals and no slash: no registry and no account can answer to it.
    assert all(re.fullmatch(r" \|\| '[A-Z-]+' ", fallback) for fallback in settings)


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow.name)
def test_githubs_gate_gets_every_attempt_and_the_jobs_result(workflow):
    jobs = yaml.safe_load(workflow.read_text())["jobs"]
    steps = jobs["gate"]["steps"]
    [verdict] = [step for step in steps if step.get("id") == "verdict"]
    moves = [step["uses"] for step in steps if step.get("with", {}).get("path") == "reports/ci"]

    assert "github.run_attempt" in jobs["run"]["steps"][-1]["with"]["name"]
    assert [re.split("[/@]", use)[-2] for use in moves] == ["restore", "download-artifact", "save"]
    assert verdict["env"]["VHIL_CI_OUTCOMES"] == "${{ needs.run.result }}"


def test_buildkites_gate_gets_every_attempt_and_the_jobs_outcomes():
    *runs, gate = yaml.safe_load((CI / "buildkite" / "pipeline.yml").read_text())["steps"]
    command = gate["command"].replace("$$", "$")
    fetching = command[command.index("buildkite-agent") : command.index("status=0")]
    agent = 'buildkite-agent() { [ "$1" = step ] && echo "$5" || echo "$3"; }\n'

    said = subprocess.check_output(["bash", "-ec", f"{agent}{fetching}printenv VHIL_CI_OUTCOMES"])

    assert said.decode().split() == ["--include-retried-jobs", *(run["key"] for run in runs)]


def test_gitlabs_gate_gets_every_attempt_and_the_jobs_statuses(tmp_path):
    jobs = gitlab_jobs()
    run, gate = jobs[".vhil-run"], jobs["vhil-gate"]

    def shell(*lines, **env):
        command = ["bash", "-ec", "\n".join(lines)]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | env, text=True)

    for pipeline, job, status in [("1", "a", "old"), ("2", "a", "failed"), ("2", "b", "success")]:
        env = {"CI_PIPELINE_ID": pipeline, "CI_JOB_NAME_SLUG": job, "CI_JOB_STATUS": status}
        shell(*run["after_script"], **env)
    said = shell(gate["before_script"][-1], "printenv VHIL_CI_OUTCOMES", CI_PIPELINE_ID="2")

    assert said.split() == ["failed", "success"]
    attempts = run["cache"][0]
    assert attempts["key"].endswith("$CI_PIPELINE_ID-$CI_JOB_NAME_SLUG")
    assert (attempts["paths"], attempts["when"]) == (["reports/ci"], "always")


def test_buildkite(lease_mount):
    *runs, gate = yaml.safe_load((CI / "buildkite" / "pipeline.yml").read_text())["steps"]

    for run in runs:
        (docker,) = run["plugins"][0].values()
        assert lease_mount in docker["volumes"]
        assert [retry["exit_status"] for retry in run["retry"]["automatic"]] == [75]
    assert gate["depends_on"] == [run["key"] for run in runs]
    assert gate["allow_dependency_failure"]
    assert " ".join(run["env"]["VHIL_CI_TARGET"] for run in runs) in gate["command"]


def test_buildkite_runs_the_command_in_a_shell_whatever_the_images_entrypoint():
    *runs, _ = yaml.safe_load((CI / "buildkite" / "pipeline.yml").read_text())["steps"]

    for run in runs:
        (docker,) = run["plugins"][0].values()
        # As the Docker plugin puts them together, for an image that starts a server.
        entrypoint = docker.get("entrypoint", "echo serving").split()
        shell = docker.get("shell", [] if "entrypoint" in docker else ["/bin/sh", "-e", "-c"])
        ran = subprocess.run(
            [*entrypoint, *shell, "echo one\nfalse\necho two"], capture_output=True
        )

        assert (ran.returncode, ran.stdout) == (1, b"one\n")


def test_buildkite_keeps_the_address_of_a_private_vhil_out_of_the_uploaded_pipeline():
    text = (CI / "buildkite" / "pipeline.yml").read_text()
    *runs, _ = yaml.safe_load(text)["steps"]

    assert set(re.findall(r"(\$+)VHIL_GIT_URL", text)) == {"$$"}
    for run in runs:
        (docker,) = run["plugins"][0].values()
        assert "VHIL_GIT_URL" in docker["environment"]


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow.name)
def test_github_can_fetch_a_private_vhil_and_leaves_no_token_behind(workflow):
    jobs = yaml.safe_load(workflow.read_text())["jobs"].values()
    settings = [step.get("with", {}) for job in jobs for step in job["steps"]]

    assert {(s["token"], s["persist-credentials"]) for s in settings if "repository" in s} == {
        ("${{ secrets.VHIL_TOKEN || github.token }}", False)
    }


def test_an_older_gitlab_runner_sees_the_exit_code_that_is_retried():
    run = gitlab_jobs()[".vhil-run"]
    script = "eval " + shlex.quote("sh -c 'exit 75'\n")
    # As such a runner wraps a job's script.
    if run["variables"].get("FF_USE_NEW_BASH_EVAL_STRATEGY") == "true":
        script = f"({script})"

    ran = subprocess.run(["bash"], input=f"set -eo pipefail\n: | {script}\nexit 0\n", text=True)

    assert ran.returncode == run["retry"]["exit_codes"]


@pytest.mark.parametrize(("inputs", "stage"), [({}, "test"), ({"stage": "verify"}, "verify")])
def test_gitlabs_jobs_are_in_stages_that_the_project_has(inputs, stage):
    jobs = gitlab_jobs(**inputs)
    merged = [jobs.get(job.get("extends"), {}) | job for n, job in jobs.items() if n[0] != "."]

    assert [job.get("stage", "test") for job in merged] == [stage, stage, ".post"]


def test_gitlab(lease_mount):
    jobs = gitlab_jobs()
    runners = read_toml(CI / "gitlab" / "runner.toml")["runners"]
    run, gate = jobs[".vhil-run"], jobs["vhil-gate"]
    targets = [jobs[name]["script"].split()[-1] for name in gate["dependencies"]]

    assert all(lease_mount in runner["docker"]["volumes"] for runner in runners)
    assert run["retry"]["exit_codes"] == 75
    assert {each["when"] for each in (run["artifacts"], gate["artifacts"], *gate["rules"])} == {
        "always"
    }
    assert gate["script"].split()[2:] == targets


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_ascend_jobs_build_and_run_in_canns_environment(recipe):
    lines = recipe.read_text().splitlines()
    builds = [line for line in lines if "--no-build-isolation" in line]
    runs = [line for line in lines if "scripts/ci-run" in line and not line.endswith(" cuda")]

    assert builds
    assert runs
    assert all(".vhil/scripts/ci-cann pip install" in line for line in builds)
    assert all(".vhil/scripts/ci-cann .vhil/scripts/ci-run" in line for line in runs)


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow.name)
def test_a_github_job_gets_its_runners_own_chips(workflow):
    matrix = yaml.safe_load(workflow.read_text())["jobs"]["run"]["strategy"]["matrix"]
    [options] = [each["devices"] for each in matrix["include"] if each["target"] == "ascend"]

    # With no value, Docker passes on the runner's.
    assert options.split()[-2:] == ["--env", CHIPS]


def test_a_buildkite_job_gets_its_agents_own_chips():
    steps = yaml.safe_load((CI / "buildkite" / "pipeline.yml").read_text())["steps"]
    [step] = [step for step in steps if step.get("key") == "vhil-ascend"]
    (docker,) = step["plugins"][0].values()

    assert CHIPS in docker["environment"]


def test_a_gitlab_runner_gives_its_chips_to_one_job_at_a_time():
    runners = read_toml(CI / "gitlab" / "runner.toml")["runners"]
    [runner] = [runner for runner in runners if runner["name"] == "ascend"]
    chips = dict(setting.split("=") for setting in runner["environment"])[CHIPS]

    assert runner["limit"] == 1
    assert all(map(str.isdecimal, chips.split(","))), "verl cannot read a range"
