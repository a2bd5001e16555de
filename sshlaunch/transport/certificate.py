"""The certificate by which the members of one run know each other."""

from __future__ import annotations

import datetime


def new_certificate() -> str:
    """With its key, as PEM. It is valid whatever a host's clock says, and worthless once its run is over."""
    # A supervisor on a host has no such package, and is given a certificate instead.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "a run of sshlaunch")])
    since, until = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), since, until)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret).decode("ascii")
