"""Optional sampling features: grammars, min_p, logit_bias, penalties and log probabilities."""
