"""What completion and `help` see of the package."""

import subprocess
import sys


def test_dir_lists_the_public_names_and_imports_none():
    code = (
        "import sys, optimum_gen_hpu as package\n"
        "assert {'Engine', *package.__all__} <= set(dir(package)) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
