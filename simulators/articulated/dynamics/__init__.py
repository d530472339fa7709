"""The stages that find a robot's acceleration, and integrate it.

Every stage reads a field only once it is complete, and gets its indices from tables that the loader made.
So none needs the engine's checks.
"""
