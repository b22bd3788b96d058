"""Each use of torch's private API, and each difference between its releases. C++ has csrc/torch_releases."""
