import sys

from exptrain.cli import main

sys.exit(main())
