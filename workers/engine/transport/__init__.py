"""Carries commands to the engine and reports back, across a thread, a process or several ranks.

Start at client.py, which is the side on the scheduler's loop and loads no torch.
"""
