"""The HTTP server. Only this package needs the `serve` extra."""
