"""Whether a run is the one that a directory has stored, and so can be resumed."""

import hashlib
from collections.abc import Iterable

from qiskit import QuantumCircuit

from flwr_faaa.app.client.secrets import derive_run_secret
from flwr_faaa.app.components import Components
from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.server.run_directory import RunIdentity
from flwr_faaa.app.settings import KEYS_MUTABLE_ON_RESUME, Settings
from flwr_faaa.data import (
    Samples,
)
from flwr_faaa.errors import InputError
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.models.export import get_spec_circuit


def compute_content_digests(
    settings: Settings,
    components: Components,
    plugin_digests: dict[str, str],
    test: Samples | None,
    run_id: str,
) -> dict[str, str]:
    """A digest of each input other than the clients' own, by description."""
    digests = {f"the plugin {name}": digest for name, digest in plugin_digests.items()}
    if test is not None:
        digest = test.fingerprint()
        if (
            settings.privacy.is_enabled
        ):  # test rows can be clients' rows, which a reader could guess
            secret = components.secret or derive_run_secret(run_id)
            digest = hashlib.sha256(secret + digest.encode()).hexdigest()
        digests["the test data"] = digest
    if components.circuit is not None:
        digests["the circuit"] = _compute_circuit_digest(components.circuit)
    return digests


def compute_format_1_digests(
    stored: RunIdentity, clients: Iterable[ClientInfo], spec: ModelSpec, test: Samples | None
) -> dict[str, str]:
    """The digests as format 1 defined them: with the clients', and of the model's whole circuit."""
    digests = {f"the data or link of {client.name}": client.fingerprint for client in clients}
    if test is not None:
        digests["the test data"] = test.fingerprint()
    if "the circuit" in stored.contents and (circuit := get_spec_circuit(spec)) is not None:
        digests["the circuit"] = _compute_circuit_digest(circuit)
    return digests


def check_same_objects(stored: RunIdentity, components: Components) -> None:
    """Raise `InputError` that names each object which differs from the stored run's."""
    differences = [
        f"{key} was passed to simulate as {description}, which resuming needs again"
        for key, description in stored.objects.items()
        if components.descriptions.get(key) != description
    ]
    if stored.format > 1:
        added = components.descriptions.keys() - stored.objects.keys() - KEYS_MUTABLE_ON_RESUME
        differences += [f"{key} is now an object" for key in sorted(added)]
    if differences:
        raise InputError(f"The run cannot be resumed: {'; '.join(differences)}.")


def check_same_contents(stored: RunIdentity, contents: dict[str, str]) -> None:
    """Raise `InputError` that names the inputs whose digests differ from the stored run's."""
    changed = [n for n in stored.contents | contents if stored.contents.get(n) != contents.get(n)]
    if changed:
        differences = "; ".join(f"{name} changed" for name in changed[:5])
        raise InputError(f"The run cannot be resumed: {differences}.")


def _compute_circuit_digest(circuit: QuantumCircuit) -> str:
    """A digest of the gate list, since QPY holds random identifiers. Stored runs hold it."""
    steps = [
        (step.name, [circuit.find_bit(q).index for q in step.qubits], list(map(str, step.params)))
        for step in circuit.data
    ]
    return hashlib.sha256(repr(steps).encode()).hexdigest()
