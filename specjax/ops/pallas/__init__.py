"""Kernels for NVIDIA's GPUs, in Pallas over Triton. BUILD_NOTES.md says why they are our own."""
