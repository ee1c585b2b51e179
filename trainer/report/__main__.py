import sys

from trainer.cli.report import main

sys.exit(main())
