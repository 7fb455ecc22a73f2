"""The `collect` command: a driver's episodes, recorded in batches by several workers, as a data set."""
