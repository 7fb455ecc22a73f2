"""The processes of a run: the supervisor, its workers, restarts, and the machine's resources."""
