"""The back end for NVIDIA GPUs. It prints IR as CUDA C, which NVRTC compiles, and launches that on torch's stream."""
