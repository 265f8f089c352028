import sys

from nbdist._cli import main

sys.exit(main())
