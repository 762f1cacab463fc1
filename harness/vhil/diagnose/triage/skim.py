"""Passes over the uneventful middle of a big log, which is what makes triage fast."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from vhil.diagnose.triage.catalog import Catalog
from vhil.diagnose.triage.events import recognise
from vhil.diagnose.triage.lines import parse
from vhil.diagnose.triage.source import Block

_END_BLOCKS = 32
_BLOCKS_BEFORE, _BLOCKS_AFTER = 2, 1
_MOST_OF_A_SORT, _MOST_UNSIGNED = 8, 200
_MOST_SHAPES = 200_000
# Lines that differ only in numbers and ids have one shape.
_VARYING = b"0123456789abcdef"
_ALARMS = (b"error", b"exception", b"traceback", b"fatal", b"critical")
_GRAM, _STRIDE = 8, 4


def skim(blocks: Iterable[Block], catalog: Catalog) -> Iterator[Block | None]:
    """Yields both ends of the log and what surrounds each new event, with None for each gap."""
    stream = iter(blocks)
    yield from islice(stream, _END_BLOCKS)
    tail = deque(islice(stream, _END_BLOCKS))
    behind: deque[Block] = deque(maxlen=_BLOCKS_BEFORE)
    sentry, gap, owed = None, False, 0
    for newest in stream:
        tail.append(newest)
        block = tail.popleft()
        sentry = sentry or _Sentry(catalog)
        if sentry.sees_news(block.data):
            if gap:
                yield None
            yield from behind
            behind.clear()
            gap, owed = False, _BLOCKS_AFTER + 1
        if owed:
            owed -= 1
            yield block
        else:
            gap |= len(behind) == _BLOCKS_BEFORE
            behind.append(block)
    if gap:
        yield None
    yield from behind
    yield from tail


class _Sentry:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        keys = [key.encode() for key in catalog.alone.keys]
        keys = [key for key in keys if not any(alarm in key for alarm in _ALARMS)]
        self._long = _GramFilter([key for key in keys if len(key) >= _GRAM + _STRIDE - 1])
        self._short = [*(key for key in keys if len(key) < _GRAM + _STRIDE - 1), *_ALARMS]
        self._shapes: set[int] = set()
        self._sorts: Counter[object] = Counter()
        # Earned by the block, so that time stays linear even if every line is a new alarm.
        self._allowance = 50_000.0

    def sees_news(self, data: bytes) -> bool:
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.clear()
        new = set(map(hash, data.translate(None, _VARYING).split(b"\n"))) - self._shapes
        self._shapes |= new
        self._allowance += 3
        news = False
        for line in self._alarming_lines(data) if new else ():
            if self._allowance < 1:
                break
            self._allowance -= 0.1
            shape = hash(line.translate(None, _VARYING))
            if shape in new and b"INFO " not in line[:100]:
                new.remove(shape)
                self._allowance -= 1 + len(line) / 2000
                news |= self._is_news(line)
        return news

    def _alarming_lines(self, data: bytes) -> Iterator[bytes]:
        lowered = data.lower()
        stop = 0
        for position in self._long.positions(lowered):
            if position >= stop:
                start, stop = _line_around(data, position)
                yield data[start:stop]
        for word in self._short:
            stop = 0
            while (position := lowered.find(word, stop)) >= 0:
                start, stop = _line_around(data, position)
                yield data[start:stop]

    def _is_news(self, raw: bytes) -> bool:
        for line in parse(0, raw.decode(errors="replace")):
            event = recognise(line, self._catalog)
            if event is None or (event.signature and event.signature.role == "noise"):
                continue
            sort = (id(event.signature), None if event.signature else event.exception)
            self._sorts[sort] += 1
            if self._sorts[sort] > _MOST_OF_A_SORT:
                continue
            self._sorts["unsigned"] += event.signature is None
            if event.signature or self._sorts["unsigned"] <= _MOST_UNSIGNED:
                return True
        return False


def _line_around(data: bytes, position: int) -> tuple[int, int]:
    stop = data.find(b"\n", position)
    return data.rfind(b"\n", 0, position) + 1, len(data) if stop < 0 else stop


class _GramFilter:
    """Finds where any of many long keys may be, in one pass however many there are.

    Wherever a key lies, one of four successive 8-byte pieces of it starts on a multiple of 4.
    """

    def __init__(self, keys: Iterable[bytes]) -> None:
        import numpy as np  # Slow to import, and only a big log needs it.

        middles = (key[(len(key) - _GRAM - _STRIDE + 1) // 2 :] for key in keys)
        grams = [middle[i : i + _GRAM] for middle in middles for i in range(_STRIDE)]
        self._np, self._grams = np, set(grams)
        self._mix, self._shift = np.uint64(0x9E3779B97F4A7C15), np.uint64(64 - 18)
        self._table = np.zeros(1 << 18, dtype=bool)
        self._table[np.frombuffer(b"".join(grams), "<u8") * self._mix >> self._shift] = True

    def positions(self, data: bytes) -> list[int]:
        count = max(0, (len(data) - _GRAM) // _STRIDE + 1)
        grams = self._np.ndarray((count,), "<u8", data, strides=(_STRIDE,))
        slots = (grams * self._mix >> self._shift).view("i8")
        hits = (self._table.take(slots).nonzero()[0] * _STRIDE).tolist()
        return [hit for hit in hits if data[hit : hit + _GRAM] in self._grams]
