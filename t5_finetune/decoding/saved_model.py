"""A TensorFlow SavedModel that holds the whole decoding loop."""

import json
import shutil
from pathlib import Path
from typing import Any

from t5_finetune.machine.tensorflow import configure, tf  # isort: skip (before Keras, to keep it quiet)
from t5_finetune.decoding.programs import Sources, Vocabulary, generate_ids, hypotheses
from t5_finetune.model.grid import lengths_before_padding
from t5_finetune.model.t5 import T5
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers import pegasus_words
from t5_finetune.text.tokenizers.tokenizer_json import T5_CLASS
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights.checkpoint import Checkpoint


def _write_example(checkpoint: Checkpoint, decoding: Decoding, folder: Path) -> None:
    """serve.py, and all that it reads."""
    tokenizer = checkpoint.need_tokenizer()
    tokenizer.save(folder)
    settings = checkpoint.input.model_dump() | {
        "tokenizer": tokenizer.file_name,
        "opening_ids": tokenizer.opening,
        "end_id": tokenizer.end_id,
        "pad_id": checkpoint.config.pad_id,
        "hidden_ids": sorted(tokenizer.hidden_ids()),
        "added_tokens": tokenizer.options.added,
        "split_special_tokens": tokenizer.options.split_special_tokens,
        "exact_scores": tokenizer.options.transformers_class == T5_CLASS,
        "decoding": decoding.model_dump(),
    }
    (folder / "serving.json").write_text(json.dumps(settings, indent=2))
    shutil.copyfile(Path(__file__).with_name("serve.py"), folder / "serve.py")
    if isinstance(tokenizer, WordPiece):
        shutil.copyfile(pegasus_words.__file__, folder / "pegasus_words.py")


def write_saved_model(checkpoint: Checkpoint, batch_size: int, folder: Path) -> None:
    tokenizer, width = checkpoint.need_tokenizer(), checkpoint.input.max_source_length
    decoding = checkpoint.decoding.for_sources(width)
    configure(gpus=[])
    module = tf.Module()
    module.weights = {name: tf.Variable(value, trainable=False) for name, value in checkpoint.tensors.items()}

    @tf.function(jit_compile=True, autograph=False)
    def decode_batch(ids: Any, seeds: Any) -> Any:
        weights = {name: variable.read_value() for name, variable in module.weights.items()}
        sources = Sources(ids, lengths_before_padding(ids, checkpoint.config.pad_id), seeds)
        vocabulary = Vocabulary(tokenizer.unwritten(checkpoint.config.vocab_size, tokenizer.uses_sentinels([])))
        return generate_ids(T5(checkpoint.config), vocabulary, decoding, weights, sources)

    # XLA needs fixed shapes, so any input is padded to whole batches of one width.
    @tf.function(input_signature=[tf.TensorSpec((None, None), tf.int32, "source_ids")], autograph=False)
    def generate(source_ids: Any) -> dict[str, Any]:
        rows, length = tf.unstack(tf.shape(source_ids))
        tf.debugging.assert_less_equal(length, width, "source_ids are longer than max_source_length")
        tf.debugging.assert_equal(
            tf.clip_by_value(source_ids, 0, checkpoint.config.vocab_size - 1),
            source_ids,
            "an id is outside the vocabulary",
        )
        batches = tf.reshape(
            tf.pad(
                source_ids, ((0, -rows % batch_size), (0, width - length)), constant_values=checkpoint.config.pad_id
            ),
            (-1, batch_size, width),
        )

        def decode(ids: Any) -> Any:
            return decode_batch(
                ids, tf.cast(tf.random.uniform((batch_size, hypotheses(decoding)), 0, 2**32, tf.int64), tf.uint32)
            )

        outputs = tf.map_fn(decode, batches, parallel_iterations=1)
        return {"output_ids": tf.reshape(outputs, (-1, decoding.outputs, decoding.max_length))[:rows]}

    module.generate = generate
    tf.saved_model.save(
        module,
        str(folder),
        {"serving_default": generate},
        tf.saved_model.SaveOptions(experimental_custom_gradients=False),
    )
    _write_example(checkpoint, decoding, folder)
