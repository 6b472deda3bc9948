"""The operators on floats and plain integers. Importing this package registers them."""

from plait.frontends.common.lowering import import_families

import_families(__name__)
