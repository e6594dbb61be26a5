"""Runs one batch through a model, over the cache. Start at paged.py, and then plan.py."""
