"""The client of OpenAI-compatible servers. Start at worker.py.

profiles.py is the table of what differs between servers. request/ writes a body, pacing/ decides
when to send it, connection.py sends it, and reply/ reads the answer.
"""
