"""Tools for models that only write text. Start at local_tools.py."""
