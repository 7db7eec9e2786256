"""Whole jobs, each a function of its settings. The commands and the Python interface both call them."""
