"""Each use of torch's private API, and each difference between its releases.

C++ has csrc/torch_releases. What a saved profile needs, and so must load without torch, is in
analysis/graph_ops.py.
"""
