"""What routers and workers say to each other, and must agree on."""
