"""`python -m pkvjax`."""

import sys

from pkvjax.cli import main

sys.exit(main())
