"""What only the command line needs: how an example is defined, run and stored."""
