"""Bookkeeping of the KV cache. No tensors live here."""
