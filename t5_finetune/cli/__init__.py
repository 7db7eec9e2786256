"""Flags to settings to commands. Nothing heavy is imported until the flags are known to be good."""
