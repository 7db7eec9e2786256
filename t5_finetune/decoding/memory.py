"""The working memory of prediction on one replica, in bytes, reckoned from above."""

from t5_finetune.feed.layout import Shape
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.objective import CHUNK_LOGITS


def _kernel_bytes(config: ModelConfig, dtype: str) -> int:
    """The decoder's joined kernels are held throughout, and under bfloat16 so is a copy of the output matrix."""
    layer = config.hidden_dim * (8 * config.heads * config.head_dim + 3 * config.ffn_dim)
    if dtype == "float32":
        return 4 * (config.decoder_layers + 1) * layer
    return 2 * ((config.decoder_layers + 1) * layer + config.vocab_size * config.hidden_dim)


def _layer_bytes(config: ModelConfig, tokens: int, scores: int) -> int:
    """Of one layer at a time, in float32. `scores` counts one head's pairs of a query and a key."""
    return 4 * tokens * (3 * config.ffn_dim + 6 * config.hidden_dim) + 10 * config.heads * scores


def generation_bytes(config: ModelConfig, dtype: str, rows: int, length: int, hypotheses: int, max_length: int) -> int:
    slots = hypotheses * max_length
    cache = (4 if dtype == "float32" else 2) * 2 * config.decoder_layers * config.heads * config.head_dim
    step = _layer_bytes(config, hypotheses, hypotheses * (slots + length)) + 16 * hypotheses * config.vocab_size
    row = _layer_bytes(config, length, length**2) + cache * (length + 2 * slots) + step
    biases = 8 * config.heads * (length + max_length) ** 2
    return _kernel_bytes(config, dtype) + biases + rows * row


def loss_bytes(config: ModelConfig, dtype: str, shape: Shape) -> int:
    source, target = shape.source_length, shape.target_length
    encoder = _layer_bytes(config, shape.source_tokens, (shape.packed_rows + 1) * source**2)
    decoder = _layer_bytes(config, shape.rows * (source + target), shape.rows * target * (source + target))
    logits = 12 * min(shape.target_tokens * config.vocab_size, CHUNK_LOGITS)
    return _kernel_bytes(config, dtype) + max(encoder, decoder) + logits
