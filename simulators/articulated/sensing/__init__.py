"""What a robot's sensors read, and all else that `measure` gives.

A stage here adds its numbers to `now.observation`, from `p.offset` on. `instrument.py` puts them after those phases of
the step that they need.
"""
