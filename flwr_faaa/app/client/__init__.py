"""The ClientApp: train on the node's own rows, then send the angles over its link."""

from flwr_faaa.app.client.application import create_client_app

app = create_client_app()
