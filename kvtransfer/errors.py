class TransferError(Exception):
    """A KV transfer from another worker failed. The caller treats this as a cache miss."""
