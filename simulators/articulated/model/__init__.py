"""From a robot's file to the arrays that the stages read, and back."""
