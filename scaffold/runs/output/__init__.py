"""From results to files that a rerun can continue. Start at output.py."""
