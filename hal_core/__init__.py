"""One Python API over every accelerator.

Names are imported at their first use, so that a plugin or a quick command pays for no more than
it needs. Importing this package runs no discovery. `__init__.pyi` lists them.
"""

import builtins

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `sum`, `max` and their kin stay out, so that `import *` hides no builtin.
__all__ = [name for name in _names if not hasattr(builtins, name)]
