"""The front door, llm.py, and all that it needs. Users import these names from `scaffold`.

Each folder imports only from those after it: scheduler, journal, trace, contracts with identity,
and base. Start with the contracts, and then follow a request from llm.py into the scheduler.
"""
