"""The shapes that generation's programs are compiled for, and when a change of shape is worth what it costs."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

from t5_finetune.model.config import ModelConfig

Shape = TypeVar("Shape", bound=Hashable)
SOURCE_PAGE = 64  # tokens
_LEAST_GAIN = 0.15
_MOST_TOKENS_IN_A_CALL = 16  # for one row


class BatchShape(NamedTuple):
    """Of the running batch on one replica."""

    rows: int
    source_pages: int
    target_pages: int
    length: int  # the longest output that a row can record
    width: int = 1  # the tokens that a step is fed for each row; see `guessing`

    def steps_of(self, asked: int) -> int:
        """In one call. Each row needs room for all that its guesses might give, so wide steps are fewer."""
        return min(asked, _MOST_TOKENS_IN_A_CALL // self.width)

    def has_pools_of(self, other: "BatchShape") -> bool:
        """Whether a batch can change from one to the other where it lies."""
        return self._replace(width=other.width) == other


class EncoderShape(NamedTuple):
    rows: int
    length: int


def power_of_two(least: float) -> int:
    return 1 << max(0, -int(-least // 1) - 1).bit_length()


def source_pages(tokens: int) -> int:
    return -(-tokens // SOURCE_PAGE)


def target_page(beams: int) -> int:
    """The positions in a page of outputs. Products with fewer than 32 slots are slow."""
    return 32 if beams == 1 else 16


def target_pages(positions: int, beams: int) -> int:
    return -(-positions // target_page(beams))


def rounded_up(least: float) -> int:
    """1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384 and so on."""
    size = power_of_two(least)
    return size * 3 // 4 if 64 < least <= size * 3 // 4 else size


def encoder_length(tokens: int) -> int:
    return 128 if 64 < tokens <= 128 else rounded_up(max(64, tokens))


class Costs(NamedTuple):
    """Rough times, each counted in the multiply-adds of a large product that would take as long."""

    compiling: float
    launching: float  # any step, or any call of the encoder
    reading_weights: int  # in rows, or tokens
    moving: int  # in steps: taking the running rows to a batch of another shape
    encoder_tokens: int  # not a cost: enough to keep the device busy

    def step(self, config: ModelConfig, beams: int, shape: BatchShape) -> float:
        inner = config.heads * config.head_dim
        weights = config.hidden_dim * (config.decoder_layers * (6 * inner + 3 * config.ffn_dim) + config.vocab_size)
        slots = shape.source_pages * SOURCE_PAGE + shape.target_pages * target_page(beams) * beams
        attention = 60 * config.decoder_layers * inner * slots
        return self.launching + weights * (self.reading_weights + shape.rows * beams * shape.width) + attention

    def encoding(self, config: ModelConfig, shape: EncoderShape) -> float:
        inner, tokens = config.heads * config.head_dim, shape.rows * shape.length
        weights = config.hidden_dim * (4 * inner + 3 * config.ffn_dim)
        layer = weights * (self.reading_weights + tokens) + 6 * inner * shape.length * tokens
        return self.launching + config.encoder_layers * layer


CPU_COSTS, GPU_COSTS = Costs(3e11, 1e8, 35, 4, 1024), Costs(1e15, 1e11, 200, 100, 16384)


class ShapeChooser(Generic[Shape]):
    """Takes a new shape once poor ones have wasted, or are about to waste, as much as compiling it costs."""

    def __init__(self, compiling: float) -> None:
        self.compiled: list[Shape] = []
        self.frozen = False  # nothing more may be compiled
        self._compiling = compiling
        self._waste = 0.0  # since a shape was last compiled

    def choose(
        self, ideal: Shape, usable: Iterable[Shape], cost: Callable[[Shape], float], now: float, ahead: float
    ) -> Shape:
        """`ideal`, or the best of the compiled shapes that are `usable`.

        `cost` is for a unit of work, of which `now` are about to be done, and `ahead` are waiting.
        """
        best = min(usable, key=cost, default=None)
        if best is None:
            return ideal
        if self.frozen or ideal in self.compiled:
            return best
        saving = max(0.0, cost(best) - cost(ideal))
        self._waste += saving * now
        # A shape that is hardly better would only use up what has been saved for a good one.
        is_worth_it = saving > _LEAST_GAIN * cost(best) and self._waste + saving * ahead > self._compiling
        return ideal if is_worth_it else best

    def add(self, shape: Shape) -> None:
        if shape not in self.compiled:
            self.compiled.append(shape)
            self._waste = 0.0
