"""One small function per ATen operator, in one file per family."""

from plait.frontends.common.lowering import import_families

import_families(__name__)
