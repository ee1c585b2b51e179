import sys

from trainer.report.command import main

sys.exit(main())
