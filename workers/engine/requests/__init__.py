"""Turns a task into tokens, and tokens back into its result. Start at intake.py."""
