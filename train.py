"""The same as `qpnet train`."""

import sys

from qpnet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
