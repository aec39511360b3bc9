"""The CUDA back end. Only `runtime.gpu` calls the driver: the rest runs unchanged in Triton's interpreter."""
