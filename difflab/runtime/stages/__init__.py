"""From a step's stages to the launcher's tasks: each is traced, judged among the others, and bound to its arrays."""
