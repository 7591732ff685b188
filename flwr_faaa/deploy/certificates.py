"""TLS certificates for the server, and keys for the nodes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA384
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)

from flwr_faaa.errors import InputError

VALIDITY_PERIOD = timedelta(days=825)


@dataclass(frozen=True)
class ServerIdentity:
    """PEM files. The authority's own key is discarded, so it can sign nothing else."""

    authority: bytes
    certificate: bytes
    key: bytes


def create_server_identity(hosts: list[str]) -> ServerIdentity:
    """A new authority, and a certificate from it for these names and addresses."""
    authority_key, server_key = _generate_key(), _generate_key()
    issuer = _to_name("flwr-faaa federation")
    # Strict verification, Python's default from 3.13, needs the key identifiers and usage.
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())

    def build(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return (
            x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + VALIDITY_PERIOD)
            .add_extension(x509.BasicConstraints(key is authority_key, None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer_id, critical=False)
        )

    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    authority = build(issuer, authority_key).add_extension(signs_certificates, critical=True)
    server = (
        build(_to_name("flwr-faaa server"), server_key)
        .add_extension(
            x509.SubjectAlternativeName(map(_to_alternative_name, hosts)), critical=False
        )
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), False)
    )
    return ServerIdentity(
        authority.sign(authority_key, SHA384()).public_bytes(Encoding.PEM),
        server.sign(authority_key, SHA384()).public_bytes(Encoding.PEM),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def create_node_key_pair() -> tuple[bytes, bytes]:
    """A private and a public key, in the OpenSSH formats that Flower reads."""
    key = _generate_key()
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH),
    )


def read_public_key(path: Path) -> bytes:
    """The PEM by which the SuperLink knows a node, from its OpenSSH public key."""
    return _read_key(path, load_ssh_public_key)


def derive_public_key(path: Path) -> bytes:
    """The same PEM, from the node's OpenSSH private key."""
    return _read_key(path, lambda content: load_ssh_private_key(content, None).public_key())


def compute_key_fingerprint(public_key: bytes) -> str:
    """The SHA-256 of a PEM public key."""
    return sha256(public_key).hexdigest()


def read_host(certificate: Path) -> str:
    """The name or address by which nodes reach the server that has this certificate."""
    extensions = x509.load_pem_x509_certificate(certificate.read_bytes()).extensions
    return str(extensions.get_extension_for_class(x509.SubjectAlternativeName).value[0].value)


def _read_key(path: Path, load: Callable[[bytes], object]) -> bytes:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load(path.read_bytes()), ec.EllipticCurvePublicKey):
            return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    raise InputError(f"{path} is not an ECDSA key in OpenSSH's format, without a passphrase.")


def _generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _to_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _to_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
