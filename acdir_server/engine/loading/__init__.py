"""From options to a loaded model: backends, devices, memory and warm-up."""
