"""What the rest of difflab may use of the engine, beyond its public names.

`controllers`, `vision`, `drawing` and the layers above them import the engine only through these modules, which
define nothing. They are private: a user's program gets no promise about them.
"""
