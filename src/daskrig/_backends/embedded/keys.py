"""A cluster's own key and certificate."""

import datetime
from pathlib import Path

from daskrig._system.files import write_private


def make_key_file(path: Path) -> None:
    """Write a new key with its self-signed certificate. Whoever reads it can join the cluster."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())  # an RSA key takes a hundred times longer
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "daskrig")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))  # a node's clock may be behind
        .not_valid_after(now + datetime.timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_private(path, certificate.public_bytes(pem) + secret)
