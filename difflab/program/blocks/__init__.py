"""Building blocks that stand among the stages of a step."""
