import sys

from optimum_gen_hpu.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
