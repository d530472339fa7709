"""A step as data: its stages and fields."""
