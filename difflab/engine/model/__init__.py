"""A simulator as data: its stages, fields, parameters and states."""
