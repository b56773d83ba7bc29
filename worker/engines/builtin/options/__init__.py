"""What an order may ask for beyond a plain draw. Each option is a part beside the sampler."""
