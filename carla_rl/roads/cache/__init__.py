"""The parts of `town_cache`: the compiling child process, the lock that lets one process do a job, and the tables of
large towns that processes share."""
