"""Decides which tokens run next, and where their keys and values lie. It needs no torch.

Start at batcher.py.
"""
