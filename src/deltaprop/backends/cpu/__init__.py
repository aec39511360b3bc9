"""The CPU back end: SIMD kernels compiled with LLVM, and a multithreaded runtime that executes them."""
