"""The working memory of prediction on one replica, in bytes, reckoned from above."""

from t5_finetune.decoding.shapes import SOURCE_PAGE, BatchShape, EncoderShape, encoder_length, target_page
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


def _value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def encoder_kernel_bytes(config: ModelConfig, dtype: str) -> int:
    layer = config.hidden_dim * (4 * config.heads * config.head_dim + 3 * config.ffn_dim)
    return _value_bytes(dtype) * config.encoder_layers * layer


def encoder_bytes(config: ModelConfig, shape: EncoderShape) -> int:
    scores = shape.rows * shape.length**2
    return _layer_bytes(config, shape.rows * shape.length, scores) + 16 * config.heads * shape.length**2


def pool_bytes(config: ModelConfig, dtype: str, beams: int, shape: BatchShape) -> int:
    slots = shape.source_pages * SOURCE_PAGE + shape.target_pages * target_page(beams) * beams
    return _value_bytes(dtype) * 2 * config.decoder_layers * config.heads * config.head_dim * slots


def generation_bytes(config: ModelConfig, dtype: str, beams: int, shape: BatchShape, longest_source: int) -> int:
    """With room to encode one source. On a GPU, TensorFlow writes a pool to a second copy."""
    slots = shape.source_pages * SOURCE_PAGE + shape.target_pages * target_page(beams) * beams
    sequences = shape.rows * beams * shape.width
    step = _layer_bytes(config, sequences, beams * shape.width * slots) + sequences * (
        24 * config.vocab_size + 64 * shape.length
    )
    encoder = encoder_bytes(config, EncoderShape(1, encoder_length(longest_source)))
    return _kernel_bytes(config, dtype) + 2 * pool_bytes(config, dtype, beams, shape) + max(step, encoder)


def loss_bytes(config: ModelConfig, dtype: str, shape: Shape) -> int:
    source, target = shape.source_length, shape.target_length
    encoder = _layer_bytes(config, shape.source_tokens, (shape.packed_rows + 1) * source**2)
    decoder = _layer_bytes(config, shape.rows * (source + target), shape.rows * target * (source + target))
    logits = 12 * min(shape.target_tokens * config.vocab_size, CHUNK_LOGITS)
    return _kernel_bytes(config, dtype) + max(encoder, decoder) + logits
