"""An ordinary Flower app, with FAAA in place of FedAvg."""
