"""Stands in for `difflab.compiler.cuda.driver`: the same kernels run on the host, and on its threads."""
