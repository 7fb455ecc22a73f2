"""What commands share: a driver's flags, how runs' settings differ, a sweep's record, and a run's test scores."""
