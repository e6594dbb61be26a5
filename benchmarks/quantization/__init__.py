"""What quantising costs in accuracy."""
