"""Differential privacy: accounting, noise, a node's ledger, and private statistics of its rows."""
