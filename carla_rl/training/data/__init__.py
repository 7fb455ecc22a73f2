"""What a run learns from besides its own rewards: data sets, and a teacher."""
