"""Pictures for people: towns and road users from above, charts, the live window and video encoding."""
