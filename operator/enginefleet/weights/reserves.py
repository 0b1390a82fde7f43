"""What an engine's worker sets aside on its device, before the KV cache is sized."""

SWAP_SHARE = 0.05
"""The largest share of a model's elements that is swapped. Workers reserve memory for that many."""
BUCKET_BYTES = 8 << 20
"""Of a broadcast. A rank has two."""
