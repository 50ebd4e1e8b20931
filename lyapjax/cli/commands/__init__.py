"""One module for each command: `register` adds its subparser, and `run` executes it."""
