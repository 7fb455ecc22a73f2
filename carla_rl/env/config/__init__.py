"""The settings of a task or of another Gymnasium environment, and the files that hold them."""
