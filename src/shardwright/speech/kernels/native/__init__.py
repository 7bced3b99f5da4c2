"""C++ inference kernels for x86-64 and 64-bit ARM, built with the package."""
