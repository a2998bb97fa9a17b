"""The Triton kernels. Every argument is a pointer, so one compiled kernel serves any batch.

A CUDA graph freezes a launch's arguments. What changes from frame to frame is therefore read from
a table on the device, which has one row per item; an address of zero marks a padding row.
The grid's first axis divides an item's work, and its second axis indexes the items.
"""

from edgevid.kernels.gpu.jit.encoder import compute_attention, compute_feed_forward, compute_logits
from edgevid.kernels.gpu.jit.preprocess import preprocess_frames
from edgevid.kernels.gpu.jit.relation import compute_relation_logits, reduce_partial_logits
from edgevid.kernels.gpu.jit.ring_buffer import project_embeddings

__all__ = [
    "compute_attention",
    "compute_feed_forward",
    "compute_logits",
    "compute_relation_logits",
    "preprocess_frames",
    "project_embeddings",
    "reduce_partial_logits",
]
