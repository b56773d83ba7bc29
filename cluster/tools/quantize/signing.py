"""Signs a folder with a local key, in the form that `worker.signatures` verifies."""

import os
from pathlib import Path

from protocol.errors import SetupError
from worker.signatures import SIGNATURE_FILE, hashing_config, signing_library

PASSWORD_VARIABLE = "BATON_SIGNING_PASSWORD"


class Signer:
    """It reads the key when it is built, so that a bad key is found before the calibration."""

    def __init__(self, key: Path) -> None:
        library = signing_library("--sign")
        password = os.fsencode(os.environ.get(PASSWORD_VARIABLE, "")) or None
        self._config = library.signing.Config().set_hashing_config(hashing_config(library))
        try:
            self._config.use_elliptic_key_signer(private_key=key, password=password)
        except OSError as error:
            raise SetupError(f"--sign: cannot read {key}: {error.strerror}") from None
        except Exception as error:  # another kind of key merely lacks an attribute
            if "password" in str(error).lower():
                raise SetupError(
                    f"--sign: {PASSWORD_VARIABLE} must hold the password of {key}, "
                    "or be unset if the key has none"
                ) from None
            raise SetupError(
                f"--sign: {key} must be an elliptic-curve private key "
                "(P-256, P-384 or P-521) in PEM format"
            ) from None

    def sign(self, folder: Path) -> None:
        self._config.sign(folder, folder / SIGNATURE_FILE)
