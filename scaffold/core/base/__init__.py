"""Knows nothing of models: errors, the event loop and the logger, and child processes."""
