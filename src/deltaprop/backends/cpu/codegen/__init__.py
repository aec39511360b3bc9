"""Generate LLVM IR from Python, compile it, and cache the machine code."""
