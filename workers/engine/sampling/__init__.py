"""Turns logits into tokens. Start at sampler.py."""
