class TransferError(Exception):
    """KV could not be had from a peer. To the caller this is a cache miss."""
