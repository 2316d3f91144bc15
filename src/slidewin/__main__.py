"""`python -m slidewin`."""

import sys

from slidewin._cli import main

sys.exit(main())
