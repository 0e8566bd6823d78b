"""An async dataflow runtime for tensor programs."""

from asyncflow.backends.driver import DeviceArray
from asyncflow.backends.interface import Device, Stream
from asyncflow.backends.names import devices
from asyncflow.errors import Error, FormatError, OpError, SignatureError, TraceError, UnsupportedError
from asyncflow.frontend import random
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.calling.python_function import function
from asyncflow.frontend.composites import composite, replace_composite
from asyncflow.frontend.control import after, check, cond, constant, emit, recover, switch, while_loop
from asyncflow.frontend.control import map_rows as map
from asyncflow.frontend.gradients import custom_gradient, grad, stop_gradient, value_and_grad
from asyncflow.frontend.images import decode_image
from asyncflow.frontend.kernels import op
from asyncflow.frontend.module import Module
from asyncflow.frontend.placing import device
from asyncflow.frontend.replicas import all_gather, all_reduce, replicate
from asyncflow.frontend.spec import Spec
from asyncflow.frontend.state import Table, Variable
from asyncflow.frontend.tokenizer import Tokenizer
from asyncflow.loading import from_torch, load, save
from asyncflow.runtime.profiling import profile

__version__ = "0.1.0"

__all__ = [
    "Device",
    "DeviceArray",
    "Error",
    "FormatError",
    "Function",
    "Module",
    "OpError",
    "SignatureError",
    "Spec",
    "Stream",
    "Table",
    "Tokenizer",
    "TraceError",
    "UnsupportedError",
    "Variable",
    "after",
    "all_gather",
    "all_reduce",
    "check",
    "composite",
    "cond",
    "constant",
    "custom_gradient",
    "decode_image",
    "device",
    "devices",
    "emit",
    "from_torch",
    "function",
    "grad",
    "load",
    "map",
    "op",
    "profile",
    "random",
    "recover",
    "replace_composite",
    "replicate",
    "save",
    "stop_gradient",
    "switch",
    "value_and_grad",
    "while_loop",
]
