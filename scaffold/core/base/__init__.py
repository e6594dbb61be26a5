"""Knows nothing of models: errors, the event loop, and child processes. Each file stands alone."""
