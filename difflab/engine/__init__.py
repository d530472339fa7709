"""The engine. Its public names are exported by `difflab`; these modules are private."""
