"""The `compare` command: groups of runs, their statistics, and the tables and the figure that show them."""
