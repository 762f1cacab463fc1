"""The suite's tokens: every byte under its own value, some longer words, and added tokens."""

from itertools import pairwise, product

# Each is an earlier token and one more byte. Three end midway through a character.
WORDS = [b"ab", b"ba", b"abc", b" A", "é".encode(), "你".encode()[:2], "x你".encode()[:2]]
WORDS += ["xé".encode()[:2], *[bytes(pair) for pair in product(b"etonis", repeat=2)][:32]]
SPECIAL = ["<pad>", "<eos>", "<eot>"]
ORDINARY_ADDED = ["<tool>"]
PIECES = [bytes([byte]) for byte in range(256)] + WORDS
PIECES += [name.encode() for name in (*SPECIAL, *ORDINARY_ADDED)]

token_of = PIECES.index
PAD, EOS, SECOND_EOS = SPECIAL_IDS = [token_of(name.encode()) for name in SPECIAL]
SPLIT_CHARACTERS = [
    *([*text.encode()] for text in "é你😀"),
    [token_of(b"\xe4\xbd"), 0xA0],
    [token_of(b"x\xe4"), 0xBD, 0xA0],
    [token_of(b"x\xc3"), 0xA9],
]


def decode(tokens: list[int], skip_special: bool, spaced: bool = True) -> str:
    """An added token has a space before it. Unless `spaced`, it has none after another one."""
    kept = [token for token in tokens if not (skip_special and token in SPECIAL_IDS)]
    pieces = (
        b" " * (token >= PAD and (spaced or skip_special or before < PAD)) + PIECES[token]
        for before, token in pairwise([0, *kept])
    )
    return b"".join(pieces).decode(errors="replace")


def spellings(word: str) -> list[list[int]]:
    """A word of capitals, and the same after a space where that takes no more tokens."""
    tokens = list(word.encode())
    spaced = f" {word[0]}".encode()
    return [tokens, [token_of(spaced), *tokens[1:]]] if spaced in PIECES else [tokens]
