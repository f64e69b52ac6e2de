"""The searches for long eluder sequences."""
