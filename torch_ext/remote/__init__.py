"""The profiler server and its client. They speak XProf's gRPC protocol, over the h2 library.

grpcio is not used, because its fork handlers kill DataLoader workers that start during a call. Nor is
grpclib 0.4.9: it takes a request of any size, and a 128 MiB reply pauses the job for 250 ms instead of 7.
"""


def serve_from_environment() -> None:
    from .environment import serve

    serve()
