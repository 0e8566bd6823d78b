"""What each op means, by family. Importing this package registers them all."""

from asyncflow.importers.common.registry import import_converters

import_converters(__name__)
