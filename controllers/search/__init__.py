"""Searches over trees of steps. tree.py has what they share; start at beam_search.py."""
