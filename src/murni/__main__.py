"""`python -m murni`."""

import sys

from murni.cli import main

sys.exit(main())
