import sys

from h5_tfds.cli.main import main

sys.exit(main())
