"""A run's folder, identity, log and report."""
