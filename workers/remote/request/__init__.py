"""Turns a task into the body that one kind of server wants. Start at body.py."""
