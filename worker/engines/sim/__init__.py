"""A timing model in place of the forward pass, with tokens that depend on the KV."""
