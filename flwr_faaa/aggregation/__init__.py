"""The aggregation rule, in NumPy alone."""
