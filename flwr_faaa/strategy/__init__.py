"""Flower strategies for models that hold angles, and the interfaces for a user's own."""
