"""Makes launches nodes of torch's graph."""
