"""What several workers need: loading a model, quoting marks, and resuming a stream."""
