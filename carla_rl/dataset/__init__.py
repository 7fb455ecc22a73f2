"""The `dataset` command: describes a data set, and converts it to and from Minari's format."""
