"""The same as `qpnet evaluate`."""

import sys

from qpnet.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
