"""One pass on the device: packing, upload and CUDA graphs."""
