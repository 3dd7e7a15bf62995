"""Create a virtual environment that has the right torch, and pin that torch in its constraints.txt.

Intel's torch build and habana_frameworks cannot be installed by name. Where this interpreter has them,
the environment inherits them, and the pin makes pip fail rather than replace that torch.
"""

import argparse
import importlib.metadata
import importlib.util
import subprocess
import sysconfig
import venv
from pathlib import Path


def inherit_torch(folder: Path) -> str:
    """Create an environment that sees this interpreter's torch; return the requirement that pins it."""
    torch = importlib.metadata.distribution("torch")
    # pip is inherited too, since Intel's images lack the package that puts one into an environment.
    venv.create(folder, system_site_packages=True, symlinks=True)
    # System packages are the base interpreter's, but Intel's installer may have used a venv of its own.
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    (packages / "gaudi.pth").write_text(f"import site; site.addsitedir({str(torch.locate_file(''))!r})\n")
    return f"torch=={torch.version}"


def install_torch(folder: Path, requirement: str, index_url: str) -> str:
    """Create an environment and install torch before anything else can choose a version."""
    venv.create(folder, symlinks=True, with_pip=True)
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet"]
    index = ["--index-url", index_url] if index_url else []
    if status := subprocess.call([*pip, *index, requirement]):
        raise SystemExit(status)
    return requirement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torch", help="what to install on a host without Gaudi software (default: fail)")
    parser.add_argument("--torch_index_url", default="", help="where to get it, if not from pip's index")
    args = parser.parse_args()
    if importlib.util.find_spec("habana_frameworks"):
        pin = inherit_torch(args.folder)
    elif args.torch:
        pin = install_torch(args.folder, args.torch, args.torch_index_url)
    else:
        parser.error("this interpreter has no habana_frameworks: use one of Intel's images, or pass --torch")
    (args.folder / "constraints.txt").write_text(pin + "\n")


if __name__ == "__main__":
    main()
