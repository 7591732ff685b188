"""The ServerApp: query the clients, agree on a model, run the rounds, and store the result."""

from flwr_faaa.app.server.application import create_server_app, run_federation, run_in_process

__all__ = ["app", "create_server_app", "run_federation", "run_in_process"]

app = create_server_app()
