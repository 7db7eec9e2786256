"""A model's architecture. Imports no Keras."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

# hidden_dim, ffn_dim, heads, head_dim, layers in each stack
SIZES = {"tiny": (64, 128, 4, 16, 2), "small": (512, 1024, 6, 64, 8), "base": (768, 2048, 12, 64, 12)}
# Format 1's fields. Later ones count toward a model's identity only where they leave their defaults.
_FIRST_FIELDS = (
    "vocab_size hidden_dim ffn_dim heads head_dim encoder_layers decoder_layers gated tied position_buckets "
    "max_distance norm_epsilon start_id end_id activation cross_position_bias scale_output attention_dropout"
)


class Adapter(BaseModel):
    """What is trained on top of frozen weights: LoRA on some kernels, and a change to the rows of new tokens."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rank: int = Field(default=0, ge=0)
    alpha: float = 1.0
    kernels: tuple[str, ...] = ()
    new_ids: tuple[int, int] = (0, 0)  # the first, and the one after the last
    new_rows_in: tuple[str, ...] = ()  # "embedding", "output"
    base: str | None = None  # a Hub name or folder under which Transformers has the frozen weights

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class ModelConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    vocab_size: PositiveInt
    hidden_dim: PositiveInt
    ffn_dim: PositiveInt
    heads: PositiveInt
    head_dim: PositiveInt
    encoder_layers: int = Field(gt=0, le=1000)
    decoder_layers: int = Field(gt=0, le=1000)
    gated: bool = True
    tied: bool = False
    position_buckets: int = Field(32, ge=4)
    max_distance: PositiveInt = 128
    norm_epsilon: float = 1e-6
    start_id: int = 0
    end_id: int = 1
    pad_id: int = 0
    bias_per_layer: bool = False  # UMT5 has a position bias in every layer, and T5 one in each stack
    # These separate bert4keras's function from Google's: see `as_function`.
    activation: Literal["relu", "gelu_tanh", "gelu_erf", "silu"] = "gelu_tanh"
    cross_position_bias: bool = False
    scale_output: bool = False
    attention_dropout: bool = True
    adapter: Adapter | None = None

    @classmethod
    def of_size(cls, size: str, vocab_size: int) -> "ModelConfig":
        hidden_dim, ffn_dim, heads, head_dim, layers = SIZES[size]
        return cls.model_validate(
            {"vocab_size": vocab_size, "hidden_dim": hidden_dim, "ffn_dim": ffn_dim, "heads": heads}
            | {"head_dim": head_dim, "encoder_layers": layers, "decoder_layers": layers}
        )

    def changed(self, **changes: Any) -> "ModelConfig":
        return ModelConfig.model_validate(self.model_dump() | changes)

    def identity(self) -> str:
        return self.model_dump_json(include={*_FIRST_FIELDS.split(), *self.model_dump(exclude_defaults=True)})

    def as_function(self, function: str) -> "ModelConfig":
        """The same weights as "google" or as "bert4keras" computes with them."""
        bert4keras = function == "bert4keras"
        gelu = "gelu_erf" if bert4keras else "gelu_tanh"
        return self.changed(
            activation=gelu if self.activation.startswith("gelu") else self.activation,
            cross_position_bias=bert4keras,
            scale_output=bert4keras or self.tied,
            attention_dropout=not bert4keras,
        )

    def layers(self, stack: str) -> int:
        return self.encoder_layers if stack == "encoder" else self.decoder_layers

    def describe(self) -> str:
        feed_forward = f"gated {self.activation}" if self.gated else self.activation
        biases = ", a position bias in every layer" if self.bias_per_layer else ""
        adapter = self.adapter
        lora = f"; LoRA of rank {adapter.rank} on {len(adapter.kernels)} kernels" if adapter and adapter.rank else ""
        return (
            f"width {self.hidden_dim}, {self.encoder_layers}+{self.decoder_layers} layers, "
            f"{self.heads} heads of {self.head_dim}, vocabulary {self.vocab_size:,}; "
            f"{feed_forward}{biases}, {'tied' if self.tied else 'separate'} output matrix, "
            f"output scale {'on' if self.scale_output else 'off'}, "
            f"cross-attention position bias {'on' if self.cross_position_bias else 'off'}; "
            f"start id {self.start_id}, end id {self.end_id}{lora}"
        )
