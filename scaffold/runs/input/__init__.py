"""From a file to prompts. Start at prompts.py."""
