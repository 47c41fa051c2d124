"""One Python API over every accelerator.

Names are imported at their first use, so that a plugin or a quick command pays for no more than
it needs. Importing this package runs no discovery. `__init__.pyi` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
