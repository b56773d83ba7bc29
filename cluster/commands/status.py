"""`baton status`."""


def status() -> None:
    raise NotImplementedError
