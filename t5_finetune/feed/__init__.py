"""From text pairs to the arrays of a step. Only `dataset` imports TensorFlow."""
