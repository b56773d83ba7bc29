"""Whether a worker reads token ids as this router means them. It does no I/O."""

from protocol.model import ModelSource
from protocol.worker_pb2 import Hello


class Tokenizers:
    """Workers announce a digest of their tokeniser. Those of the first release announce only
    their model, so its tokeniser has to be read here, unless it is the router's own model."""

    def __init__(self, model: ModelSource, digest: str) -> None:
        self._model = model
        self._digest = digest
        # None for a model whose tokeniser could not be read.
        self._digest_of: dict[ModelSource, str | None] = {model: digest}

    def model_to_read(self, hello: Hello) -> ModelSource | None:
        """The model whose tokeniser must be given to `learn` before this worker can be judged."""
        model = _model_of(hello)
        return None if hello.tokenizer_digest or model in self._digest_of else model

    def learn(self, model: ModelSource, digest: str | None) -> None:
        self._digest_of[model] = digest

    def mismatch(self, hello: Hello) -> str:
        """Why the worker must get no token ids from this router; empty if it may."""
        model = _model_of(hello)
        digest = hello.tokenizer_digest or self._digest_of.get(model)
        if digest == self._digest:
            return ""
        if digest is None:
            return f"the tokeniser of its model, {_name(model)}, could not be read"
        if _name(model) == _name(self._model):
            return f"the tokeniser of {_name(model)} differs between it and this router"
        return (
            f"its model, {_name(model)}, has a different tokeniser "
            f"from this router's model, {_name(self._model)}"
        )


def _model_of(hello: Hello) -> ModelSource:
    return ModelSource(hello.layout.model, hello.layout.revision)


def _name(model: ModelSource) -> str:
    return f"{model.name} at revision {model.revision}" if model.revision else model.name
