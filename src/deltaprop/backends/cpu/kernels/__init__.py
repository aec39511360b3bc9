"""The kernels. An `emit_*` function runs at compile time and emits LLVM IR; its docstring describes that IR."""
