from vhil.devices.cuda import system


def test_the_compiler_is_looked_for_under_cuda_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert system.check_compiler().status == "warn"

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(mode=0o755)

    assert system.check_compiler().status == "ok"


def test_a_restricted_ptrace_scope_rules_out_sharing_segments(tmp_path, monkeypatch):
    (tmp_path / "scope").write_text("3\n")
    monkeypatch.setattr(system, "_PTRACE_SCOPE", tmp_path / "scope")

    assert not system.can_take_descriptors()
