"""A PennyLane classifier under FAAA."""
