"""LoRA adapters: their files, merging, and serving them unmerged."""
