import sys

from lyapjax.cli import main

sys.exit(main())
