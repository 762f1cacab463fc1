"""Compares sets of tensors by their digests."""

from collections.abc import Mapping, Sequence

from vhil.core.errors import Mismatch

Digests = Mapping[str, str]
_NAMED = 6


def assert_same_tensors(got: Sequence[Digests], expected: Sequence[Digests], what: str) -> None:
    """Each side has one entry a rank. A failure names the tensors that differ."""
    __tracebackhide__ = True
    if not expected or len(got) != len(expected) or not all(expected):
        raise Mismatch(f"{what}: {len(got)} rank(s) reported tensors, of {len(expected)}")
    lines = []
    for rank, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        names = sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
        if names:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            lines.append(
                f"on rank {rank}, {len(names)} of {len(theirs)} tensors differ: "
                f"{', '.join(names[:_NAMED])}{more}"
            )
            lines += [
                f"  {name}: {ours.get(name, 'missing')}, expected {theirs.get(name, 'none')}"
                for name in names
            ]
    if lines:
        raise Mismatch(f"{what}: " + "\n".join(lines))
