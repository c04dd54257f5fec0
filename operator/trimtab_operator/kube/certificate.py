"""The operator's TLS identity: self-signed, pinned by every pod, and kept in a Secret.

Pods outlive the operator, so it is made once and never expires. If it is lost, a new one
reaches running pods through an annotation: see `pods.manifests.Injection`. The jobs' keys
are derived from the private key, so they last as long.
"""

import base64
import ssl
import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from trimtab_operator.kube.client import Api

_NO_EXPIRY = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # RFC 5280, 4.1.2.5
_FILES = "tls.crt", "tls.key"


async def load(api: Api, namespace: str, secret_name: str, host: str) -> tuple[str, str]:
    """Return the certificate and its key as PEM, making them if the Secret is empty.

    Raises OSError if the Secret is damaged.
    """
    path = f"/api/v1/namespaces/{namespace}/secrets/{secret_name}"
    secret = await api.request("GET", path)
    if "tls.key" not in secret.get("data", {}):
        certificate, key = generate(host)
        filled = secret | {"stringData": {"tls.crt": certificate, "tls.key": key}}
        secret = await api.request("PUT", path, filled)
    try:
        certificate, key = (base64.b64decode(secret["data"][name]).decode() for name in _FILES)
        server_context(certificate, key)
    except (KeyError, ValueError, ssl.SSLError):
        raise OSError(
            f"the Secret {namespace}/{secret_name} holds no matching tls.crt and tls.key. Restore "
            "it, or remove its data to get a new pair"
        ) from None
    return certificate, key


def generate(host: str) -> tuple[str, str]:
    """Return a new self-signed certificate for this host, and its key, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "trimtab")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - timedelta(days=1))
        .not_valid_after(_NO_EXPIRY)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem).decode(), private.decode()


def server_context(certificate: str, key: str) -> ssl.SSLContext:
    """Return the agent server's TLS context, from a certificate and key in PEM."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile("w") as file:  # `ssl` reads keys only from files
        file.write(key + certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return context
