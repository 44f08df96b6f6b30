"""CUDA sources, the launches that use them, the kernel generator, and compiling."""
