"""A SuperNode's process, and the worker that handles one of its messages."""

import os
from collections.abc import Callable
from contextlib import closing

from flwr.app import Context, Message
from flwr.common.constant import SubStatus
from flwr.supercore.app_utils import start_parent_process_monitor
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.logger import update_console_handler
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output


def run_client_task(
    address: str, token: str, handler: Callable[[Message, Context, bytes], Message]
) -> None:
    """Reply to one message. Unlike `flwr-clientapp`, this neither extracts nor imports the bundle.

    Args:
        address: The SuperNode's Runtime API, as `host:port`.
        token: The task's token.
        handler: Returns the reply, given the message, its context and the run's bundle.
    """
    client = RuntimeHttpClient.from_server_address(
        address,
        insecure=True,
        root_certificates=None,
        interceptors=[RuntimeTokenHttpInterceptor(token)],
        retry_invoker=make_simple_http_retry_invoker(),
    )
    with closing(client):
        heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
        heartbeat.start()
        message, context, _, fab = pull_task_input(client)
        push_message(client, handler(message, context, fab.content), context)
        heartbeat.stop()
        push_task_output(client, context, SubStatus.COMPLETED, "")


def run_supernode() -> None:
    """`flower-supernode`, which here also exits when its parent process is killed."""
    from flwr.supernode.cli import flower_supernode

    update_console_handler(timestamps=True, colored=False)
    start_parent_process_monitor(os.getppid())
    flower_supernode()


if __name__ == "__main__":
    run_supernode()
