"""Runs a circuit under an Aer `NoiseModel` on the engine's density-matrix simulator."""
