"""Adapters for Flower: records, the in-process grid, and every private name that is used."""
