"""The outputs of a run: its record, its report, and the formats that sweeps share with it."""
