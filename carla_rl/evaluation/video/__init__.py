"""Videos of evaluated episodes, which play in a browser at real speed."""
