"""Route driving: follow a planned route at a target speed, alone or in traffic."""
