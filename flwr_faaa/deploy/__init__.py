"""Real federations on Flower's SuperLink and SuperNodes: set-up, launchers and submission."""
