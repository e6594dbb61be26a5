"""The tuned path on CPUs: C kernels that are compiled on first use. Start at model.py."""
