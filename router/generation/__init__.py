"""From a request to a stream of deltas. Nothing here knows a transport or a wire protocol."""
