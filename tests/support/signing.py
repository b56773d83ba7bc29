"""Key pairs, and folders signed as `python -m model_signing sign key` signs them."""

import model_signing
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec


class KeyPair:
    def __init__(self, folder, name="release", key=None, password=None):
        key = key or ec.generate_private_key(ec.SECP256R1())
        pem = serialization.Encoding.PEM
        encryption = (
            serialization.BestAvailableEncryption(password)
            if password
            else serialization.NoEncryption()
        )
        self.private, self.public = folder / f"{name}.key", folder / f"{name}.pub"
        self.private.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption)
        )
        self.public.write_bytes(
            key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        )
        self.trusted = (self.public.read_text().strip(),)

    def sign(self, folder, *left_out):
        hashing = model_signing.hashing.Config().set_ignored_paths(paths=["model.sig", *left_out])
        signer = model_signing.signing.Config().use_elliptic_key_signer(private_key=self.private)
        signer.set_hashing_config(hashing).sign(folder, folder / "model.sig")
        return folder


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
