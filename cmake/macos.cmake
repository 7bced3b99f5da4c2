# Builds the kernels for Apple's ARM chips, on any system, with the clang in PyPI's `ziglang`.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER python-zig c++ -target aarch64-macos.14.0)
set(CMAKE_INSTALL_NAME_TOOL true CACHE FILEPATH "CMake insists on one, and never calls it")
