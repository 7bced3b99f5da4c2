"""C++ inference kernels for x86-64, built on the user's machine."""
