"""Readers, tokenizers, pretraining objectives and scores. Imports neither TensorFlow nor Keras."""
