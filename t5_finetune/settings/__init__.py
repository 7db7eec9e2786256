"""Typed, validated settings. Each field is a flag, a config key and a Python keyword."""
