"""The profiler server and its client. They speak XProf's gRPC protocol, over the h2 library.

grpcio is not used, because its fork handlers kill DataLoader workers that start during a call.
"""


def serve_from_environment() -> None:
    from .environment import serve

    serve()
