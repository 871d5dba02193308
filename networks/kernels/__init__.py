"""The operations of a pass, in PyTorch (`plain`) and in Triton (`fused`)."""
