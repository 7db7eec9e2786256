"""Greedy, beam and sampled generation over a step function."""
