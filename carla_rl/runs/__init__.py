"""What a run stores on disk: its folder, metrics, policies, checkpoints and recorded episodes."""
