import sys

from mpicoll._cli import main

sys.exit(main())
