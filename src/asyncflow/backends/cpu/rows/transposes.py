"""The kernels for a copy that swaps two axes. They read and write whole vectors."""

from typing import NamedTuple

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder
from asyncflow.backends.cpu.llvm.emit import Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.machine.assembler import ceil_divide
from asyncflow.backends.cpu.rows.body import kernel_entry
from asyncflow.loops.fusion import MIN_COLUMNS
from asyncflow.loops.terms import Access, Number
from asyncflow.loops.views import count_of, merged_axes

# A task is a block with this many elements on a side, of one matrix of a stack.
BLOCK = 64
SQUARE_BYTES = 32
# The pixels in a task of weaving.
STRETCH = 4096


class TransposeKernel(NamedTuple):
    """The accesses' rows are the matrices. Each one's step is the stride along the axis that isn't 1."""

    source: Access  # Adjacent along the target's height.
    target: Access
    height: Number
    width: Number

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        task = f.parameters[1]
        height, width = arguments[self.height], arguments[self.width]
        down, across = height.ceil_divide(BLOCK), width.ceil_divide(BLOCK)
        top, left, matrix = task % down * BLOCK, task // down % across * BLOCK, task // down // across
        bottom, right = (top + BLOCK).at_most(height), (left + BLOCK).at_most(width)
        source, target = arguments.pointer(self.source, matrix), arguments.pointer(self.target, matrix)
        source_step, target_step = arguments[self.source.step], arguments[self.target.step]
        side = min(SQUARE_BYTES, f.cpu.vector_bytes) // self.source.dtype.itemsize
        whole_bottom, whole_right = bottom & -side, right & -side

        with f.loop(top, whole_bottom, side) as row, f.loop(left, whole_right, side) as column:
            lines = [(source + ((column + at) * source_step + row)).load(side) for at in range(side)]
            for at, line in enumerate(transposed(lines)):
                (target + ((row + at) * target_step + column)).store(line)
        with (
            f.loop(top, bottom) as row,
            f.loop((row < whole_bottom).choose(whole_right, left), right) as column,
        ):
            target[row * target_step + column] = source[column * source_step + row]


class WeaveKernel(NamedTuple):
    """Copies a few planes into pixels of that many channels, or back. The accesses' rows are the images."""

    planes: Access  # Its step is from one plane to the next.
    pixels: Access
    to_pixels: bool
    channels: int
    length: Number

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        task, channels = f.parameters[1], self.channels
        length = arguments[self.length]
        image, first = task // length.ceil_divide(STRETCH), task % length.ceil_divide(STRETCH) * STRETCH
        pixels, last = arguments.pointer(self.pixels, image), (first + STRETCH).at_most(length)
        start = arguments.pointer(self.planes, image)
        planes = [start + arguments[self.planes.step] * channel for channel in range(channels)]
        side = min(SQUARE_BYTES, f.cpu.vector_bytes) // max(self.planes.dtype.itemsize, 2)
        for lanes, begin, end in (side, first, last & -side), (1, last & -side, last):
            with f.loop(begin, end, lanes) as at:
                self._move([plane + at for plane in planes], pixels + at * channels, lanes)

    def _move(self, planes: list[Pointer], pixels: Pointer, lanes: int) -> None:
        count = lanes * self.channels
        if not self.to_pixels:
            woven = pixels.load(count)
            for channel, plane in enumerate(planes):
                plane.store(woven.shuffle(range(channel, count, self.channels)))
        elif lanes == 1:
            for channel, plane in enumerate(planes):
                pixels[channel] = plane.load()
        else:
            parts = [plane.load(lanes) for plane in planes]
            while len(parts) > 1:
                pairs = zip(parts[::2], [*parts[1::2], None])
                parts = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
            pixels.store(
                parts[0].shuffle([at % self.channels * lanes + at // self.channels for at in range(count)])
            )


def transposed(lines: list[Val]) -> list[Val]:
    """Swaps the off-diagonal blocks of a square, for each size of block."""
    lanes, block = len(lines), 1
    while block < lanes:
        low = [lane + (lanes - block) * bool(lane & block) for lane in range(lanes)]
        high = [pick + block for pick in low]
        lines = [
            lines[at & ~block].shuffle(high if at & block else low, lines[at | block]) for at in range(lanes)
        ]
        block *= 2
    return lines


def transpose_launch(builder: LaunchBuilder) -> Launch | None:
    """None if the group is anything else, or a row kernel would do as well."""
    node, *others = builder.group.nodes
    if others or node.op != "copy" or node.views[0].buffer is None:
        return None
    source, target = merged_axes(node.views[0], node.target)
    if source.strides.count(1) != 1 or target.strides.count(1) != 1:
        return None
    down, across = source.strides.index(1), target.strides.index(1)
    if down == across:
        return None
    stack = [axis for axis in range(len(target.shape)) if axis not in (down, across)]
    height, width = target.shape[down], target.shape[across]
    few = [side if isinstance(side, int) and side < MIN_COLUMNS else 0 for side in (height, width)]
    to_pixels = bool(few[1]) and not few[0] and target.strides[down] == width
    to_planes = bool(few[0]) and not few[1] and source.strides[across] == height
    if not (to_pixels or to_planes) and (any(few) or target.dtype.itemsize < 4):
        return None

    read, written = builder.lines(source, stack, across), builder.lines(target, stack, down)
    sides = builder.number(height), builder.number(width)
    matrices, work = builder.size(count_of(target.axes(stack).shape)), builder.size(target.count) * 4
    if to_pixels or to_planes:
        planes, pixels, length = (read, written, height) if to_pixels else (written, read, width)
        weave = WeaveKernel(planes, pixels, to_pixels, max(few), builder.number(length))
        return builder.launching(weave, matrices * ceil_divide(builder.size(length), STRETCH), work)
    blocks = ceil_divide(builder.size(height), BLOCK) * ceil_divide(builder.size(width), BLOCK)
    return builder.launching(TransposeKernel(read, written, *sides), matrices * blocks, work)
