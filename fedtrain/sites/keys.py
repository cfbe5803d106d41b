"""The keys of a federation, and the certificate by which sites know their coordinator."""

from __future__ import annotations

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def new_private_key() -> str:
    """Makes a key on the curve P-384, which is what Flower authenticates sites with."""
    key, plain = ec.generate_private_key(ec.SECP384R1()), serialization.NoEncryption()
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain).decode()


def load(private_key: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(private_key.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key is of another kind")
    return key


def public_key(private_key: str) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return load(private_key).public_key().public_bytes(_PEM, form).decode()


def certificate(private_key: str, host: str) -> str:
    """Makes a self-signed certificate. A site trusts this one certificate, and no authority."""
    key, now = load(private_key), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedtrain coordinator")])
    reached_as: x509.GeneralName
    try:
        reached_as = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        reached_as = x509.DNSName(host)
    builder = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([reached_as]), critical=False)
    )
    return builder.sign(key, hashes.SHA384()).public_bytes(_PEM).decode()


def validity_problem(pem: str) -> str:
    """Says why a certificate is not valid at this machine's time, or nothing if it is."""
    found, now = x509.load_pem_x509_certificate(pem.encode()), datetime.datetime.now(datetime.UTC)
    if now > found.not_valid_after_utc:
        return f"expired on {found.not_valid_after_utc:%Y-%m-%d}"
    if now < found.not_valid_before_utc:
        return f"is valid only from {found.not_valid_before_utc:%Y-%m-%d}, so a clock is wrong"
    return ""
