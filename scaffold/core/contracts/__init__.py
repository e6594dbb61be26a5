"""What users write against, and what workers and controllers share.

Start with tasks.py, results.py, controller.py and worker.py.
"""
