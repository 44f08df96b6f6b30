"""`python -m cudaep`."""

import sys

from cudaep.cli.main import main

sys.exit(main())
