"""Self-signed certificates for `router.https`."""

import subprocess

from router.settings import HttpsSettings


def save_certificate(folder):
    """For 127.0.0.1. A client trusts it by taking the certificate itself as its authority."""
    folder.mkdir(exist_ok=True)
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-keyout key.pem -out cert.pem -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return HttpsSettings(f"{folder}/cert.pem", f"{folder}/key.pem")
