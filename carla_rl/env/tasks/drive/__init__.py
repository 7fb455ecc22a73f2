"""Drive: routes with lane changes, the Leaderboard's scenarios and its criteria."""
