"""Users' files as pairs and documents."""
