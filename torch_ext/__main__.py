"""``python -m torch_ext``."""

import os
import sys

if __name__ == "__main__":
    if sys.path[0] == os.getcwd():  # a file there, such as json.py, would be taken for one of Python's
        sys.path[0] = os.path.dirname(sys.executable)  # as under the torch-ext command

    from .cli import main

    sys.exit(main())
