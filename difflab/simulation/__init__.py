"""What users hold: simulators, states, trajectories, and the functions that run and check them."""
