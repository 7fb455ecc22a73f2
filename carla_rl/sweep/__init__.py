"""The `sweep` command: variants and seeds, each a `train` process, on their shares of the machine."""
