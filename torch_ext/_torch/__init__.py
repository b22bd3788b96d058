"""Every difference between torch's releases for the Python code. csrc/torch_releases is its C++ twin."""
