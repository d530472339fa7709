"""A robot that stands on legs, made ready for learning to walk."""
