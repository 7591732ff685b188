"""A convolutional network with a quantum layer."""
