import sys

from torch_autosched.cli.main import main

sys.exit(main())
