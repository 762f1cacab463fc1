import sys

from vhil.cli.main import main

sys.exit(main())
