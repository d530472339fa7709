"""Makes kernel launches nodes of torch's graph."""
