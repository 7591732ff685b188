"""What a node does with one message: apply its owner's policy, run the ClientApp, and log."""

import re
from contextlib import suppress
from dataclasses import dataclass
from logging import ERROR, WARNING

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common import log

from flwr_faaa.deploy.audit import AuditLog
from flwr_faaa.deploy.bundles import CLIENT_APP, Bundle
from flwr_faaa.deploy.directories import NodeDirectory
from flwr_faaa.errors import InputError
from flwr_faaa.flower.internals import ErrorCode
from flwr_faaa.flower.internals.fab import load_client_app

ALLOWED_APPS_KEY = "allowed-apps"
ANY_APP = "any"


def parse_allowed_apps(text: str) -> frozenset[str]:
    """The digests, or `ANY_APP`, in the comma-separated value of `allowed-apps`."""
    entries = frozenset(filter(None, (entry.strip().lower() for entry in text.split(","))))
    for entry in entries:
        if not re.fullmatch(rf"{ANY_APP}|[0-9a-f]{{64}}", entry):
            raise InputError(
                f"{ALLOWED_APPS_KEY} = {entry!r}: expected {ANY_APP}, or the digests that "
                "`flwr-faaa deploy digest` prints."
            )
    return entries


@dataclass(frozen=True)
class MessageHandler:
    """Returns the reply to a message. It runs the code in a bundle only if that is allowed.

    Attributes:
        directory: The node's directory.
        allowed_apps: The result of `parse_allowed_apps`.
        is_new_run: Whether this is the first message of its run.
    """

    directory: NodeDirectory
    allowed_apps: frozenset[str]
    is_new_run: bool

    def __call__(self, message: Message, context: Context, fab: bytes) -> Message:
        audit_log, site = AuditLog(self.directory.audit_file), str(context.node_config.get("name"))
        try:
            if self.is_new_run:
                audit_log.record_run(context.run_id, Bundle(fab))
            audit_log.record_message("received", site, message)
            reply = self._run_client_app(message, context, Bundle(fab))
            # Before it is sent: content that cannot be logged does not leave the node.
            audit_log.record_message("sent", site, reply)
        except Exception as error:
            # Only the type leaves the node, because the text can quote a sample.
            log(ERROR, "The ClientApp raised an exception.", exc_info=error)
            reason = f"The ClientApp raised {type(error).__name__}; see the output of that node."
            reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
            with suppress(OSError):
                audit_log.record_message("sent", site, reply)
        return reply

    def _run_client_app(self, message: Message, context: Context, bundle: Bundle) -> Message:
        if app := self._load_client_app(bundle):
            return app(message, context)
        reason = (
            f"This node does not run the app {bundle.name!r}. Its owner can allow it with "
            f"{ALLOWED_APPS_KEY}={bundle.digest}."
        )
        log(WARNING, "%s", reason)
        return Message(Error(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, reason), reply_to=message)

    def _load_client_app(self, bundle: Bundle) -> ClientApp | None:
        if self.allowed_apps and not self.allowed_apps.isdisjoint({ANY_APP, bundle.digest}):
            directory = self.directory.state / "apps" / bundle.digest
            return load_client_app(bundle.content, bundle.client_app, directory)
        if bundle.client_app != CLIENT_APP:
            return None
        # The installed one: a module of the same name in the bundle is never extracted.
        from flwr_faaa.app.client import app

        return app
