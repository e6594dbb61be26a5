"""What all methods share. Start at method.py and sample.py."""
