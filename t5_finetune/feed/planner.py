"""Chooses a few compiled shapes for a data set, and deals each update's examples into them.

The loss is a sum, so an update may be split over replicas and passes in any way. The rare update that is too big
for the largest shape takes one more pass: memory never exceeds what was tried before training, and nothing compiles
in the middle of a run.
"""

from collections.abc import Sequence

import numpy as np

from t5_finetune.feed.layout import Shape, pack

Pass = tuple[Shape, list[list[int]]]  # for each replica, the numbers of its examples
_COVERED = 0.99  # of updates fit the largest shape
_SIMULATED_UPDATES = 200


def round_up(value: float, precision: int = 5) -> int:
    """Up to a multiple of 8 with few significant bits, so that like data sets share cached programs."""
    unit = max(8, 2 ** (int(value).bit_length() - precision))
    return int(-(-max(value, 1) // unit) * unit)


def _deal(lengths: np.ndarray, bins: int, shape: Shape) -> list[list[int]] | None:
    """Longest first, each to the emptiest bin that has room; None if one finds no room."""
    chosen: list[list[int]] = [[] for _ in range(bins)]
    sources, targets = [0] * bins, [0] * bins
    pairs = lengths.tolist()
    for index in np.argsort(-lengths.sum(axis=1), kind="stable").tolist():
        source, target = pairs[index]
        roomy = [
            b
            for b in range(bins)
            if len(chosen[b]) < shape.rows
            and sources[b] + source <= shape.source_tokens
            and targets[b] + target <= shape.target_tokens
        ]
        if not roomy:
            return None
        best = min(roomy, key=lambda b: sources[b] + targets[b])
        chosen[best].append(index)
        sources[best] += source
        targets[best] += target
    return chosen


def _rows_needed(lengths: np.ndarray, bins: list[list[int]], shape: Shape) -> int:
    """Of the encoder's packed grid, in the bin that needs most."""
    return (
        max(int(pack(lengths[chosen, 0], shape.source_length).max(initial=0)) for chosen in bins) // shape.source_length
        + 1
    )


class Planner:
    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        replicas: int,
        accumulate: int = 1,
        shapes: int = 1,
        longest: Sequence[int] = (1, 1),
    ) -> None:
        """`lengths` is [examples, 2], of the data or of a sample; `longest` bounds what the sample may lack."""
        self.replicas, self.accumulate = replicas, accumulate
        bins = replicas * accumulate
        rows = -(-batch_size // bins)
        source_length, target_length = (round_up(most, 4) for most in np.maximum(lengths.max(axis=0), longest))
        full = Shape(rows, source_length, target_length, rows * source_length, rows * target_length, rows)
        random = np.random.default_rng(0)
        needs = []
        for _ in range(min(_SIMULATED_UPDATES, max(20, 50_000 // batch_size))):
            update = lengths[random.integers(len(lengths), size=batch_size)]
            dealt = _deal(update, bins, full) or []
            tokens = np.max([update[chosen].sum(axis=0) for chosen in dealt], axis=0)
            needs.append([*tokens, _rows_needed(update, dealt, full)])
        sources, targets, packed = np.transpose(needs)
        # Targets are the lesser cost, so all shapes share their room.
        target_tokens = max(target_length, round_up(np.quantile(targets, _COVERED)))
        levels = np.quantile(sources, np.linspace(0, _COVERED, shapes + 1)[1:])
        capacities = sorted({max(source_length, round_up(level)) for level in levels})
        self.shapes = [
            full._replace(
                source_tokens=room, target_tokens=target_tokens, packed_rows=int(packed[sources <= room].max())
            )
            for room in capacities
        ]

    def passes(self, lengths: np.ndarray) -> list[Pass]:
        self._make_room_for(lengths.max(axis=0))
        count = self.accumulate
        while True:
            for shape in self.shapes:
                bins = _deal(lengths, count * self.replicas, shape)
                if bins and _rows_needed(lengths, bins, shape) <= shape.packed_rows:
                    groups = [bins[start : start + self.replicas] for start in range(0, len(bins), self.replicas)]
                    return [(shape, group) for group in groups if any(group)]
            count += 1

    def _make_room_for(self, longest: np.ndarray) -> None:
        """Only a user's own stream, whose sample did not show its longest examples, gets here."""
        for side, length in zip(("source", "target"), longest.tolist(), strict=True):
            if length > getattr(self.shapes[0], f"{side}_length"):
                room = round_up(length, 2)
                self.shapes = [
                    shape._replace(
                        **{f"{side}_length": room, f"{side}_tokens": max(room, getattr(shape, f"{side}_tokens"))}
                    )
                    for shape in self.shapes
                ]
