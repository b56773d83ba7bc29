"""Which workers serve a request. Nothing here changes the fleet."""
