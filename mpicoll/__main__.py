import sys

from mpicoll._tools.cli import main

sys.exit(main())
