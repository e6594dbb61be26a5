"""What the library itself costs, with a stand-in where the model would be."""
