"""Decides which secret an address may be sent. Start at keys.py."""
