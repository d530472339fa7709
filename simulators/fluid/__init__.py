"""Incompressible Navier-Stokes on a staggered grid, in 2-D and 3-D. `step.py` lists the phases."""
