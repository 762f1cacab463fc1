import pytest

from vhil.core.errors import UsageError
from vhil.core.locations import TARGETS
from vhil.core.records import Package
from vhil.devices.cpu.host import CpuPlugin
from vhil.profiles import choose
from vhil.profiles.choose import resolve_target
from vhil.supervisor.environment import base_environment

KNOWN = """
[[known]]
test = "suites/a.py::test[*-x]"
link = "https://example.org"
package = "vllm-ascend"
versions = ">=0.9,<0.10"
cause = "boom"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="runner.toml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return resolve_target(str(tmp_path / name))

    return load


@pytest.mark.parametrize("name", sorted(path.stem for path in TARGETS.glob("*.toml")))
def test_each_built_in_target_loads(name):
    target = resolve_target(name)

    assert target.name == target.argument == name
    assert target.profile.requires.suites


def test_extending_merges_tables_adds_known_issues_and_replaces_the_rest(load):
    base = resolve_target("cpu").profile
    load('extends = "cpu"\nmodels.dense.path = "weights"\n' + KNOWN, "fleet.toml")

    own = load('extends = "fleet.toml"\nlimits.log_mb = 5\nrequires.suites = ["device"]')

    profile = own.profile
    assert (profile.limits.log_mb, profile.limits.kv_cache_mb) == (5, base.limits.kv_cache_mb)
    assert (profile.requires.suites, profile.requires.devices) == (["device"], 2)
    assert len(profile.known) == len(base.known) + 1
    assert profile.models.dense.path == own.argument.replace("runner.toml", "weights")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('dtpye = "float32"', "unknown key 'dtpye'. Did you mean 'dtype'"),
        ("limits.call_second = 5", "'limits.call_second'. Did you mean 'call_seconds'"),
        ('models.moe.hubb = "a/b"', "'models.moe.hubb'. Did you mean 'hub'"),
        (KNOWN + 'notes = ""', r"'known\[1\].notes'. Did you mean 'note'"),
        ('limits.call_seconds = "5"', "limits.call_seconds: .*number"),
        ("limits.call_seconds = 0", "greater than 0"),
        ("limits = 5", "should be a table"),
        ('without = ["graph"]', "Did you mean 'graphs'"),
        ('requires.suites = ["weight-sync"]', "Did you mean 'weight_sync'"),
        ("environment.OMP_NUM_THREADS = 1", "OMP_NUM_THREADS: .*string"),
        ('environment."A=B" = "1"', "cannot be set"),
        ('models.moe = {hub = "a/b", path = "c"}', "either `hub` or `path`"),
        (KNOWN.replace("vllm-ascend", "vlm"), "Did you mean 'vllm'"),
        (KNOWN.replace(">=0.9,<0.10", "0.9"), "versions: Invalid specifier"),
        (KNOWN.replace("boom", "(boom"), "not a regular expression"),
        (KNOWN.replace("[[known]]", "[known]"), "known: .*list"),
        ("format_version = 2", "Upgrade vhil"),
        ("dtype = float32", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, message):
    with pytest.raises(UsageError, match=rf"runner\.toml.*{message}"):
        load(f'extends = "cpu"\n{text}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the key 'device' is missing"),
        ('extends = "runner.toml"', "in a circle"),
        ('extends = "cdua"', "Did you mean 'cuda'"),
        ('device = "tpu"\ndtype = "float32"', "no device plugin is named 'tpu'"),
    ],
)
def test_a_profile_that_leads_nowhere_is_refused(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_loads(load, encoding):
    assert load('extends = "cpu"\r\ndtype = "float16"\r\n', encoding=encoding).dtype == "float16"


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("latin-1", r"not UTF-8 \(byte 33\)"), ("utf-32", "is UTF-32"), ("utf-16-le", "UTF-8")],
)
def test_a_profile_in_another_encoding_is_refused_not_changed(load, encoding, message):
    with pytest.raises(UsageError, match=message):
        load('extends = "cpu"\nenvironment.A = "é"\n', encoding=encoding)


@pytest.mark.parametrize(
    ("nodeid", "version", "applies"),
    [
        ("suites/a.py::test[1-x]", "0.9.1+cpu", True),
        ("suites/a.py::test[1-x]", "0.9.2.dev3+gabc", True),
        ("suites/a.py::test[1-x]", "0.10.0", False),
        ("suites/a.py::test[1-x]", "unknown", False),
        ("suites/a.py::test[1-y]", "0.9.1", False),
    ],
)
def test_a_known_issue_applies_by_test_and_version(load, nodeid, version, applies):
    issue = load(f'extends = "cpu"\n{KNOWN}').profile.known[0]

    packages = {"vllm_ascend": Package(version=version)}
    assert (issue.lists(nodeid) and issue.affects(packages)) is applies


def test_a_profiles_search_path_goes_before_the_inherited_one(load, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/inherited")

    target = load('extends = "cpu"\nenvironment.PYTHONPATH = "/checkout"')

    assert base_environment(target)["PYTHONPATH"] == "/checkout:/inherited"


@pytest.fixture
def machine_with(monkeypatch):
    def install(*present):
        def load_plugin(name):
            plugin = CpuPlugin()
            plugin.accelerator, plugin.present = name != "cpu", lambda: name in present
            return plugin

        monkeypatch.setattr(choose, "load_plugin", load_plugin)

    return install


@pytest.mark.parametrize(("present", "chosen"), [((), "cpu"), (("ascend",), "ascend")])
def test_with_no_target_the_accelerator_is_chosen_and_said(machine_with, present, chosen):
    machine_with(*present)

    target = resolve_target(None)

    assert target.name == chosen
    assert target.note.endswith(chosen)


def test_two_kinds_of_accelerator_are_left_to_the_user(machine_with):
    machine_with("ascend", "cuda")

    with pytest.raises(UsageError, match="Choose with --target"):
        resolve_target(None)
