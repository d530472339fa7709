"""Turns IR into LLVM's text, for one element at a time or in lanes.

Lanes are either environments, for the whole of the code, or the iterations of one loop.
"""
