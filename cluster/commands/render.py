"""`baton render`."""


def render() -> None:
    raise NotImplementedError
