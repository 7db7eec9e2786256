"""This machine's processors, cards and peers, and the import of TensorFlow."""
