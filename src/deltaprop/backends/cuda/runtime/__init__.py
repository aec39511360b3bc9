"""Device memory, streams, host-device transfers and CUDA graphs."""
