"""Models on disk, as NumPy arrays: our format, foreign formats and vocabulary surgery."""
