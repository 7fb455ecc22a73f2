"""Other libraries on our environments, with our networks and every setting of ours that they have."""
