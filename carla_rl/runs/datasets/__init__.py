"""Data sets: recorded episodes to learn from. A folder holds an `index` and the `chunks` that it lists."""
