"""Runs requests, on the loop's thread.

scheduler.py admits a request, and run.py drives its tree. frame.py has the theory of that tree:
generators.py steps generators, and call.py takes one task to its worker. budget.py and cost.py
limit tokens and money. state.py holds what is known of a request, and handle.py shows it to the
caller.
"""
