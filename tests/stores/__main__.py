"""pytest, with these arguments, where scenarios may start the server."""

import sys

from tests.stores.server import launch

result = launch("-m", "pytest", "-p", "no:cacheprovider", *sys.argv[1:], timeout=900, check=False)
print(result.stdout, result.stderr, end="")
sys.exit(result.returncode)
