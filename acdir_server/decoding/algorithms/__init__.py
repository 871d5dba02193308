"""Decoding algorithms: each plans the passes of one request, and takes their outputs."""
