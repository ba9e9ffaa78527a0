"""guest_bytecode.py DIR: compiles the sources there."""

import compileall
import sys
import warnings
from py_compile import PycInvalidationMode

warnings.simplefilter("ignore")
# A wheel may hold templates, or code for another Python, so a file that fails is skipped.
# The sources are read-only, so an import need not compare them with their bytecode.
compileall.compile_dir(sys.argv[1], quiet=2, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
