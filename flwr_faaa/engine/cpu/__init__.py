"""The CPU back end: one Numba kernel that runs every program, in float64."""
