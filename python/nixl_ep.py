"""Gives way to ferry's package of this name, so that NIXL EP's own and it share no file.

If NIXL EP is installed too, Python takes its folder and not this module. `ferry-run` then helps.
"""

import importlib
import sys

from ferry_tools import DROP_INS

sys.path.insert(0, str(DROP_INS))
del sys.modules[__name__]
importlib.import_module(__name__)
