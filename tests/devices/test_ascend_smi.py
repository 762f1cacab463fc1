"""Seeded property tests of the npu-smi parsers and of Huawei's version order."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devices.standins import HEADERS, Npu, info_table
from vhil.core.errors import MachineFault
from vhil.devices.ascend import ids, installation, smi

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
endings = st.sampled_from(["\n", "\r\n", "   \n", "\t\r\n", "\n\n"])
process = st.tuples(
    st.integers(1, 2**22), st.sampled_from(["", "python3", "ray::Worker 1"]), st.integers(0, 99999)
)


@st.composite
def machines(draw):
    layout = draw(st.sampled_from(sorted(HEADERS)))
    cards = sorted(draw(st.sets(st.integers(0, 40000), min_size=1, max_size=4)))
    places = [(card, chip) for card in cards for chip in range(2 if "3" in layout else 1)]
    return layout, [
        Npu(
            card,
            chip,
            number,
            health=draw(st.sampled_from(["OK", "Warning", "Alarm", "Critical", "UNKNOWN"])),
            used=draw(st.integers(0, 200000)),
            total=draw(st.integers(1, 200000)),
            processes=tuple(draw(st.lists(process, max_size=2))),
        )
        for number, (card, chip) in enumerate(places)
    ]


@seeded
@given(machines(), endings, st.sampled_from(["", "DrvMngGetConsoleLogLevel failed.\n"]))
def test_any_table_reads_back(described, ending, noise):
    layout, npus = described
    table = smi.parse_info((noise + info_table(npus, layout)).replace("\n", ending))
    assert [
        (c.card, c.chip, c.health, c.memory_used_mb, c.memory_total_mb) for c in table.chips
    ] == [(npu.card, npu.chip, npu.health, npu.used, npu.total) for npu in npus]
    assert [(p.card, p.chip, p.pid, p.name, p.memory_mb) for p in table.processes] == [
        (npu.card, npu.chip, *process) for npu in npus for process in npu.processes
    ]
    assert ids.logical_ids(table.chips, None) == list(range(len(npus)))
    assert len(set(map(ids.uid, table.chips))) == len(npus)


@seeded
@given(machines(), st.data())
def test_a_cut_table_never_gives_a_wrong_chip(described, data):
    text = info_table(described[1], described[0])
    whole = smi.parse_info(text).chips
    try:
        chips = smi.parse_info(text[: data.draw(st.integers(0, len(text)))]).chips
    except MachineFault:
        return
    assert chips
    assert chips == whole[: len(chips)]


@seeded
@given(machines(), st.data())
def test_a_damaged_table_gives_chips_or_a_fault(described, data):
    text = info_table(described[1], described[0])
    start = data.draw(st.integers(0, len(text)))
    junk = data.draw(st.text("|/ \n\x00²٣0x-", max_size=6))
    try:
        table = smi.parse_info(text[:start] + junk + text[start + data.draw(st.integers(0, 90)) :])
    except MachineFault as fault:
        assert "npu-smi" in str(fault)  # noqa: PT017
    else:
        assert table.chips


@seeded
@given(st.text())
@pytest.mark.parametrize(
    "parse",
    [
        smi.parse_info,
        smi.parse_mapping,
        smi.parse_cards,
        lambda t: smi.parse_fields(t, "Chip Name"),
    ],
)
def test_other_text_is_unreadable(parse, text):
    with pytest.raises(MachineFault, match="cannot read"):
        parse(text)


@seeded
@given(st.permutations(range(6)), endings, st.sampled_from(["  ", "\t", " " * 30]))
def test_any_mapping_decides_the_logical_ids(order, ending, gap):
    rows = [["NPU ID", "Chip ID", "Chip Logic ID", "Chip Name"]]
    for card, logical in enumerate(order):
        rows += [[card, 0, logical, "Ascend 910B3"], [card, 1, "-", "Mcu"]]
    mapping = smi.parse_mapping(ending.join("\t" + gap.join(map(str, row)) for row in rows))
    chips = smi.parse_info(info_table([Npu(card) for card in range(6)])).chips
    assert ids.logical_ids(chips, mapping) == order


words = st.text("abcXYZ019._", min_size=1, max_size=8)


@seeded
@given(st.dictionaries(words, st.text("abc:=, 01", max_size=12).map(str.strip)), endings)
def test_any_fields_read_back(fields, ending):
    fields["NPU ID"] = "3"
    text = ending.join(f"\t{name}    : {value}" for name, value in fields.items())
    assert smi.parse_fields(text, "NPU ID") == fields
    lowered = {name.lower(): value for name, value in fields.items()}
    text = ending.join(f"{name}={value}" for name, value in fields.items())
    assert installation.parse_version_file(text) == lowered


def test_versions_are_in_release_order():
    ordered = ["7.0.T10", "8.2.RC1", "8.3.RC1", "8.3.RC2", "8.5.0", "24.1.rc3.7", "24.1.0.3"]
    ordered += ["25.0.rc1.1", "25.2.0", "25.3.rc1", "25.3.0", "25.5.t3.b001", "25.10.0"]
    assert all(itertools.starmap(installation.is_older, itertools.pairwise(ordered)))
    assert installation.is_older("25.3.rc1.2", "25.3.RC1") is False
    assert installation.is_older("x.x.x", "25.3.RC1") is None
