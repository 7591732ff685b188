"""The Flower app: one ServerApp and one ClientApp, for every way of running."""
