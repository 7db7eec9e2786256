"""Which tokens of a reference lie on a longest common subsequence with a prediction, sentence by sentence.

Libraries fill a table of the two lengths' product for this, which takes half a minute for 10,000 tokens. Here a
column of that table, for all of the reference's sentences at once, is the bits of one integer (Hyyrö's method).
"""

from collections import defaultdict
from collections.abc import Sequence

Sentences = Sequence[Sequence[str]]


def _slide_down(cursors: int, stops: int, every_bit: int) -> int:
    """Move each set bit of `cursors` down to the nearest stop at or below it."""
    passable, distance = every_bit & ~stops, 1
    while moving := cursors & passable:
        cursors |= moving >> distance
        passable &= passable << distance
        distance *= 2
    return cursors & stops


def matched_tokens(firsts: Sentences, seconds: Sentences) -> list[str]:
    """The tokens of `firsts` that lie on the subsequence of their sentence with any sentence of `seconds`.

    Of equally long subsequences it takes the one that rouge-score takes when `firsts` is the reference.
    """
    tokens: list[str | None] = []
    last_bits = 0
    for sentence in firsts:
        tokens += [None, *sentence]  # the bit between two sentences stops carries and cursors
        last_bits |= 1 << (len(tokens) - 1)
    places: dict[str, int] = defaultdict(int)
    for index, token in enumerate(tokens):
        if token is not None:
            places[token] |= 1 << index
    token_bits, every_bit, matched = sum(places.values()), (1 << len(tokens)) - 1, 0
    for sentence in seconds:
        # A bit is 0 where the table's value is greater than that of the token before.
        column, columns = token_bits, []
        for token in sentence:
            found = column & places[token]
            column = ((column + found) | (column - found)) & token_bits
            columns.append(column)
        cursors = last_bits
        for token, column in zip(reversed(sentence), reversed(columns), strict=True):
            cursors = _slide_down(cursors, places[token] | (every_bit ^ column), every_bit)
            hits = cursors & places[token]
            matched |= hits
            cursors = (cursors ^ hits) | (hits >> 1)
    bits = f"{matched:b}"[::-1]
    return [token for token, bit in zip(tokens, bits, strict=False) if bit == "1" and token is not None]
