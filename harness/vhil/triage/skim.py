"""Passes over the uneventful middle of a big log, which is what makes triage fast."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from vhil.triage.catalog import Catalog
from vhil.triage.events import recognise
from vhil.triage.lines import parse
from vhil.triage.source import Block

_END_BLOCKS = 32
_BLOCKS_BEFORE, _BLOCKS_AFTER = 2, 1
_MOST_OF_A_SORT, _MOST_UNSIGNED = 8, 200
_MOST_SHAPES = 200_000
# Lines that differ only in numbers and ids have one shape.
_VARYING = b"0123456789abcdef"
_EXCEPTION_ALARMS = (b"Error", b"Exception")
_NATIVE_ALARMS = ": error: ", "fatal error", "llvm error", "what(): ", "check failed: ", " panicked"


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
    """Watches for a sort of event that the log has not yet shown many times."""

    def __init__(self, catalog: Catalog) -> None:
        from vhil.triage.keys import KeyFinder  # Loads NumPy, which a small log can spare.

        self._catalog = catalog
        keys = [key.encode() for key in (*catalog.alone.keys, *_NATIVE_ALARMS)]
        self._finder = KeyFinder(keys, exact=_EXCEPTION_ALARMS)
        self._shapes: set[int] = set()
        self._sorts: Counter[object] = Counter()
        # Earned by the block, so that time stays short even if every line is a new alarm.
        self._allowance = 20_000.0

    def sees_news(self, data: bytes) -> bool:
        self._allowance += 1.5
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.clear()
        news = False
        for position in self._finder.positions(data):
            if self._allowance < 0:
                break
            start, stop = data.rfind(b"\n", 0, position) + 1, data.find(b"\n", position)
            line = data[start : stop if stop >= 0 else None]
            self._allowance -= 0.04 + len(line) / 20_000
            shape = hash(line.translate(None, _VARYING))
            if shape not in self._shapes and b"INFO " not in line[:100]:
                self._shapes.add(shape)
                self._allowance -= 1 + len(line) / 200
                news |= self._is_news(line)
        return news

    def _is_news(self, raw: bytes) -> bool:
        for line in parse(0, raw.decode(errors="replace")):
            event = recognise(line, self._catalog)
            if event is None or event.role == "noise":
                continue
            sort = (id(event.signature), None if event.signature else event.exception)
            self._sorts[sort] += 1
            if self._sorts[sort] > _MOST_OF_A_SORT:
                continue
            self._sorts["unsigned"] += event.signature is None
            if event.signature or self._sorts["unsigned"] <= _MOST_UNSIGNED:
                return True
        return False
