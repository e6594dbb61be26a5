"""Reward models in this process. Start at worker.py."""
