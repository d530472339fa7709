"""Launches a kernel that takes tensors, as those of ops and tapes do."""
