"""The replay buffer in shared memory, and how batches are sampled from it."""
