"""Turns a server's chunks into tokens and a result. Start at reply.py."""
