"""What a step of the engine costs the host, apart from the model."""
