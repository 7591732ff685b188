"""From samples to the inputs of a circuit."""
