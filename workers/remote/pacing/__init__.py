"""Decides when a request is sent, and when it is sent again. Start at pacer.py."""
