"""The prefill role: computes prompts and holds their KV for a decode worker."""
