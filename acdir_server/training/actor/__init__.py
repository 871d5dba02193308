"""`acdir train-actor`: LoRA training of an actor. `run.py` is the entry point."""
