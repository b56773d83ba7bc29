"""Everything that talks to Ray and Ray Serve: service discovery, deploying and supervision."""
