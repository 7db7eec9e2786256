"""The builder, the update, and a run with its checkpoints and report."""
