"""T5 as pure functions of named weights, on `keras.ops`."""
