"""The tuned path on CUDA: Triton kernels, replayed from CUDA graphs. Start at model.py."""
