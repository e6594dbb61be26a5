"""Runs requests, on the loop's thread.

scheduler.py admits a request, and run.py drives its tree. frame.py has the theory of that tree:
process.py steps generators, and call.py takes one task to its worker.
handle.py is the caller's view of a request.
"""
