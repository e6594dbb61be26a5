"""The batched engine behind `LocalWorker`. docs/architecture.md follows a request through it.

To read it, start with the loop in engine.py, and go on with batcher.py, prefix_tree.py, plan.py,
attention.py and paged.py. The folders cpu/ and gpu/ only do the same faster.
"""
