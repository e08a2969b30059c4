"""`python -m feedline`."""

import sys

from feedline._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
