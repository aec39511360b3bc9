"""Activations, costs and optimizer updates as pure functions, and the tracer that compiles them."""
