"""Chooses what an environment holds beside the releases that were asked for."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from vhil.core.packages import installed_distributions
from vhil.releases import running, uv
from vhil.releases.running import CPU_REBUILD, Member

_ENGINES = (CPU_REBUILD, "vllm")
_STACK = (*_ENGINES, "vllm-ascend", "verl")
_LIBRARIES = ("torch", "torch-npu", "transformers", "ray")
_EXTRAS = {"verl": "verl-core"}


@dataclass(frozen=True)
class Plan:
    wanted: dict[str, str]
    """What comes from the index without its dependencies, as a specifier by name."""
    kept: list[Member]
    """What is linked in from the running interpreter: no index need have that build."""
    libraries: list[str]
    preferred: list[str]


def make_plan(releases: Mapping[str, str]) -> Plan:
    here = installed_distributions()
    versions = {running.distribution_name(k): running.parse_version(v) for k, v in releases.items()}
    wanted = {name: f"=={version.public}" for name, version in versions.items()}
    if "vllm" in wanted and "vllm" in here and here["vllm"].version.endswith("+cpu"):
        # The makers' own CPU build, in whose place a CUDA build would not do.
        wanted["vllm"] += "+cpu"
    # vllm-ascend works with the vLLM of its own number alone.
    if ascend := versions.get("vllm-ascend"):
        wanted.setdefault(running.distribution_name("vllm"), f"=={ascend.base_version}")
    elif "vllm-ascend" in here and (vllm := versions.get("vllm")):
        wanted["vllm-ascend"] = f">={vllm.base_version}.dev0,<={vllm.base_version}"
    names = {*running.device_plugins(), *_STACK} & here.keys() - wanted.keys()
    if CPU_REBUILD in {*here, *wanted}:
        names.discard("vllm")
    return Plan(
        wanted=dict(sorted(wanted.items())),
        kept=[running.keep(name, here[name]) for name in sorted(names)],
        libraries=[name for name in _LIBRARIES if name in here],
        preferred=sorted(f"{name}=={found.version}" for name, found in here.items()),
    )


def resolve_rest(plan: Plan, members: Sequence[Member], scratch: Path) -> list[str]:
    """The pins of everything that the members need."""
    versions = {member.name: member.version for member in members}
    needs = {member.name: _needs(member) for member in members}
    if ascend := needs.get("vllm-ascend"):
        # vLLM's wheel asks for CUDA's torch, in whose place vllm-ascend puts its own.
        for engine in needs.keys() & _ENGINES:
            own = {need.name for need in ascend} | {"torch", "torchaudio", "torchvision"}
            needs[engine] = [need for need in needs[engine] if need.name not in own]
    lines = list(plan.libraries)
    for name, needed in needs.items():
        lines += [str(need) for need in needed if need.name not in _STACK]
        if name not in _STACK and name in plan.wanted:
            lines.append(f"{name}=={Version(versions[name]).public}")
    # uv keeps to the versions in an earlier output wherever it can.
    scratch.write_text("\n".join(plan.preferred))
    ruled_out: list[str] = []
    pins = others = uv.resolve(lines, uv.WHEELS_ONLY, output=scratch)
    # Where no other torch fits, torchvision may have been built for the first after all.
    with contextlib.suppress(uv.NoSolution):
        while not ascend and (torch := _torch_of_another_build(others)):
            ruled_out.append(f"torch!={torch}")
            others = uv.resolve(lines + ruled_out, uv.WHEELS_ONLY, output=scratch)
        # The pin torch==X alone would take X+cpu again.
        pins = others + ruled_out
    return [pin for pin in pins if pin.partition("==")[0] not in versions]


def _torch_of_another_build(pins: list[str]) -> Version | None:
    """An index may have torch X+cpu and only CUDA's torchvision, which cannot load beside it."""
    chosen = {name: version for name, _, version in (pin.partition("==") for pin in pins)}
    if not {"torch", "torchvision"} <= chosen.keys():
        return None
    torch = Version(chosen["torch"])
    return torch if torch.local not in (None, Version(chosen["torchvision"]).local) else None


def _needs(member: Member) -> list[Requirement]:
    needs = []
    for need in map(Requirement, member.requires):
        if need.marker and not need.marker.evaluate({"extra": _EXTRAS.get(member.name, "")}):
            continue
        need.name, need.marker = canonicalize_name(need.name), None
        # A CPU build asks for torch==X+cpu, which PyPI lacks. Any build of X will do.
        need.specifier = SpecifierSet(",".join(str(s).partition("+")[0] for s in need.specifier))
        needs.append(need)
    return needs
