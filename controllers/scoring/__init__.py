"""Ways to score a sample. Start at scorers.py."""
