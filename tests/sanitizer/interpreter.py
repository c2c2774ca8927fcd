"""Runs a launch list as csrc/cuda/launch.cc does, which lists the instructions' operands."""

import enum
import io
import operator
from typing import NamedTuple

VERSION = 1


class Op(enum.IntEnum):
    """A copy, because importing jaxflash imports JAX."""

    CONSTANT = 0
    DIMENSION = 1
    ADDRESS = 2
    MULTIPROCESSORS = 3
    ADD = 4
    MULTIPLY = 5
    DIVIDE = 6
    MINIMUM = 7
    LESS = 8
    SET_PARAM = 9
    SET_TENSOR_MAP = 10
    FILL = 11
    LAUNCH = 12
    LAUNCH_EARLY = 13


_ARITHMETIC = {
    Op.ADD: operator.add,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: lambda a, b: a // b if a >= 0 else -(-a // b),  # towards zero, as in C++
    Op.MINIMUM: min,
    Op.LESS: lambda a, b: int(a < b),
}


class Image(NamedTuple):
    digest: bytes
    name: bytes
    shared_bytes: int
    cubin: bytes


def read_kernels(kernels):
    stream, images = io.BytesIO(kernels), []
    while stream.tell() < len(kernels):
        digest, name, _, shared_bytes, size = (stream.readline()[:-1] for _ in range(5))
        images.append(Image(digest, name, int(shared_bytes), stream.read(int(size))))
    return images


def run(driver, call, addresses):
    """`addresses` has those of the call's arguments, and then those of its results."""
    if call["version"] != VERSION:
        raise ValueError(f"the launch list has version {call['version']}, not {VERSION}")
    images, buffers = read_kernels(call["kernels"]), call["arguments"] + call["results"]
    # A view cannot grow, so a write past its end fails.
    stack, params = [], memoryview(bytearray(4096))

    def pop(count):
        """In the order in which they were pushed."""
        return [stack.pop() for _ in range(count)][::-1]

    words = iter(memoryview(call["program"]).cast("q"))
    for op in map(Op, words):
        match op:
            case Op.CONSTANT:
                stack.append(next(words))
            case Op.DIMENSION:
                buffer, axis = pop(2)
                stack.append(buffers[buffer]["shape"][axis])
            case Op.ADDRESS:
                stack.append(addresses[stack.pop()])
            case Op.MULTIPROCESSORS:
                stack.append(driver.multiprocessors)
            case Op.SET_PARAM:
                value, size, offset = pop(3)
                params[offset : offset + size] = value.to_bytes(8, "little", signed=True)[:size]
            case Op.SET_TENSOR_MAP:
                rank, address, element, swizzle, promotion, offset = pop(6)
                axes = zip(*(pop(3) for _ in range(rank)), strict=True)
                encoded = driver.tensor_map(address, element, swizzle, promotion, *axes)
                params[offset : offset + len(encoded)] = encoded
            case Op.FILL:
                address, value, size = pop(3)
                if size > 0:
                    driver.fill(address, value, size)
            case Op.LAUNCH | Op.LAUNCH_EARLY:
                kernel, blocks, threads = pop(3)
                driver.launch(images[kernel], blocks, threads, params, op is Op.LAUNCH_EARLY)
            case _:
                stack.append(_ARITHMETIC[op](*pop(2)))
