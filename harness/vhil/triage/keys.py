"""Finds any of many keys in a text, at a cost that does not grow with their number."""

from collections.abc import Iterator, Sequence

import numpy as np

_MIX, _BITS = 0x9E3779B97F4A7C15, 18
# One message, printed over and over, must not crowd out the rest.
_MOST_OF_A_KEY = 4


class KeyFinder:
    def __init__(self, keys: Sequence[bytes], exact: Sequence[bytes]) -> None:
        """`keys` are in lower case and match in any; `exact` match only as they are."""
        self._exact = exact
        long = _Grams([key for key in keys if len(key) >= 11], width=8, stride=4)
        short = _Grams([key for key in keys if 5 <= len(key) < 11], width=4, stride=2)
        self._sieves = long, short
        self._tiny = [key for key in keys if len(key) < 5]

    def positions(self, data: bytes) -> Iterator[int]:
        """A position inside each key's first few occurrences, the long keys first."""
        lowered = data.lower()
        for sieve in self._sieves:
            yield from sieve.positions(lowered)
        for key in self._tiny:
            yield from _occurrences(key, lowered)
        for key in self._exact:
            yield from _occurrences(key, data)


def _occurrences(key: bytes, data: bytes) -> Iterator[int]:
    position = data.find(key)
    while position >= 0:
        yield position
        position = data.find(key, position + 1)


class _Grams:
    """Wherever a key lies, one of `stride` successive pieces starts on a multiple of `stride`.

    So only those places are looked up, all at once, in a hash table of the pieces.
    """

    def __init__(self, keys: Sequence[bytes], width: int, stride: int) -> None:
        self._width, self._stride = width, stride
        self._type = np.dtype(f"<u{width}")
        self._mix = self._type.type(_MIX >> (64 - 8 * width) | 1)
        self._shift = self._type.type(8 * width - _BITS)
        self._keys: dict[bytes, list[tuple[bytes, int]]] = {}
        for key in keys:
            starts = range(len(key) - width - stride + 2)
            _, best = max((self._rarity(key[start:]), start) for start in starts)
            for offset in range(best, best + stride):
                self._keys.setdefault(key[offset : offset + width], []).append((key, offset))
        self._table = np.zeros(1 << _BITS, dtype=bool)
        self._table[np.frombuffer(b"".join(self._keys), self._type) * self._mix >> self._shift] = 1

    def _rarity(self, text: bytes) -> int:
        """Pieces of common letters turn up by chance, and each time costs a check."""
        pieces = (text[start : start + self._width] for start in range(self._stride))
        return min(len(piece.translate(None, b" etaoinsr")) for piece in pieces)

    def positions(self, data: bytes) -> Iterator[int]:
        count = max(0, (len(data) - self._width) // self._stride + 1)
        pieces = np.ndarray((count,), self._type, data, strides=(self._stride,))
        slots = (pieces * self._mix >> self._shift).astype(np.intp)
        found: dict[bytes, int] = {}
        for hit in (self._table.take(slots).nonzero()[0] * self._stride).tolist():
            for key, offset in self._keys.get(data[hit : hit + self._width], ()):
                if data.startswith(key, hit - offset):
                    found[key] = found.get(key, 0) + 1
                    if found[key] <= _MOST_OF_A_KEY:
                        yield hit
                    break
