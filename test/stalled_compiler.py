def stalled_compiler(folder):
    """A value for CXX. It makes the file ``compiling`` in the folder, and waits for one named ``forked``."""
    compiler = folder / "compiler"
    compiler.write_text(f"""#!/bin/sh
        touch {folder}/compiling
        until [ -e {folder}/forked ]; do sleep 0.01; done
        exec c++ "$@"
    """)
    compiler.chmod(0o755)
    return str(compiler)
