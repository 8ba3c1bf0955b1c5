"""`batched`: the items of many callers, sent in one call."""
