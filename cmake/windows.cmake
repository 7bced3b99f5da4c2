# Builds the kernels for Windows on x86-64, on any system, with the clang in PyPI's `ziglang`.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_CXX_COMPILER python-zig c++ -target x86_64-windows-gnu)
