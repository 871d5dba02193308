"""Decoding: the algorithms, the canvas and its schedule, and batched sampling and remasking on the device."""
