"""The converters, by family. Importing this package registers them."""

from asyncflow.importers.common.registry import import_converters

import_converters(__name__)
