"""The Responses API. body.py turns a request into a chat, and reply.py writes the answer."""
