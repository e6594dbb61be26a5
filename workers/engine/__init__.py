"""The batched engine behind `LocalWorker`. docs/architecture.md follows a request through it.

Start with the loop in engine.py. build.py and check.py choose how to run a model. Each folder
imports only from those after it: transport; cpu, gpu and requests; model and sampling; scheduling.
"""
