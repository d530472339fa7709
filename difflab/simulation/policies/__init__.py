"""Feed-forward policies as stages, so that observing, deciding and moving are one launch."""
