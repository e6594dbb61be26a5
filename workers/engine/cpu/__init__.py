"""The tuned path on CPUs: C kernels in native/, which are compiled on first use.

Start at model.py. step.py runs a described decoder whole, on the weights that matrix.py packs.
"""
