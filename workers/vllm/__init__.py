"""vLLM's engine as a worker. Start at worker.py."""
