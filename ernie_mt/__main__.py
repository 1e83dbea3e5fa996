import sys

from ernie_mt.cli import main

sys.exit(main())
