"""Turns intermediate code into LLVM's, for one element at a time or in lanes. Each file's class adds to the last's.

Lanes are either environments, for the whole of the code, or the turns of one loop.
"""
