import sys

from jax_msa.cli import main

sys.exit(main())
