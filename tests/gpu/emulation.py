"""Runs the fused kernel's real PTX without a GPU.

The package calls NVIDIA's real Python bindings, and those call the `Driver` here. It gives each
module to NVIDIA's assembler, translates it to C, and runs one thread after another with every
access to memory checked. Torch's side is the pretended GPU of `cuda_pretence.py`.
"""

import ctypes
import subprocess
import traceback
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import torch
from cuda.bindings import driver as bindings
from cuda.bindings import nvjitlink
from cuda_pretence import GPU, STREAM, pretended_device
from ptx_to_c import translate

from torchonline.compiler import cuda

CONTEXT, VERSION = 0xC0, 99_990
INVALID_PTX, ILLEGAL_ADDRESS, UNKNOWN = 218, 700, 999


def assembled(ptx, card="sm_90"):
    """The assembler's report. It raises for bad PTX, and for a function that is missing."""
    options, text = [f"-arch={card}", "-verbose", "-Xptxas=-v", "-no-cache"], ptx.encode()
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        nvjitlink.get_info_log(linker, log := bytearray(nvjitlink.get_info_log_size(linker)))
        return log.decode()
    finally:
        nvjitlink.destroy(linker)


def compiled(source, path, *options):
    flags = ["-shared", "-fPIC", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", *options]
    command = ["cc", *flags, "-x", "c", "-", "-o", path, "-lm"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def exported(*types):
    """Marks a method of `Driver` as a function of CUDA's driver with these types of parameter."""

    def mark(method):
        method.signature = CFUNCTYPE(c_int, *types)
        return method

    return mark


def put(place, value, kind=c_void_p):
    kind.from_address(place).value = value


class Driver:
    """The calls that the package makes. A process can have only one, since the bindings keep it.

    Attributes:
        reports: the assembler's report for each PTX that has been loaded.
        faults: what has gone wrong in launches.
    """

    def __init__(self, folder):
        self.folder, self.modules, self.reports, self.faults = folder, [], {}, []
        self.tensors, self.contexts, self.functions = [], [], {}
        source = Path(__file__).with_name("driver.c").read_text()
        path = compiled(source, folder / "libcuda.so.1", "-O2", "-Wl,-soname,libcuda.so.1")
        self.library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        self.find = CFUNCTYPE(c_void_p, c_char_p)(self.address_of)
        c_void_p.in_dll(self.library, "find_function").value = address(self.find)
        assert bindings.cuDriverGetVersion()[1] == VERSION, "a real driver was loaded first"

    def address_of(self, name):
        if (method := getattr(self, name.decode(), None)) is None:
            return None

        def call(*arguments):  # ctypes would turn an exception into a random status
            try:
                return method(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return UNKNOWN

        return address(self.functions.setdefault(name, method.signature(call)))

    @exported(c_void_p)
    def cuDriverGetVersion(self, version):
        put(version, VERSION, c_int)

    @exported(c_uint)
    def cuInit(self, flags):
        assert flags == 0

    @exported(c_void_p, c_int)
    def cuDeviceGet(self, device, index):
        assert index == GPU.index
        put(device, index, c_int)

    @exported(c_void_p, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, CONTEXT)

    @exported(c_void_p)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    @exported(c_void_p)
    def cuCtxPopCurrent(self, context):
        put(context, self.contexts.pop())

    @exported(c_void_p, c_char_p)
    def cuModuleLoadData(self, module, image):
        assert self.contexts == [CONTEXT]
        ptx = image.decode()
        try:
            self.reports[ptx] = self.reports.get(ptx) or assembled(ptx)
        except nvjitlink.nvJitLinkError:
            return INVALID_PTX
        path = compiled(translate(ptx), self.folder / f"{len(self.modules)}.so", "-O0")
        self.modules.append((ptx, ctypes.CDLL(path)))
        return put(module, len(self.modules))

    @exported(c_void_p, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        assert self.contexts == [CONTEXT]
        assert f".entry {name.decode()}(" in self.modules[module - 1][0]
        put(function, module)

    @exported(c_void_p, *[c_uint] * 7, *[c_void_p] * 3)
    def cuLaunchKernel(self, function, *arguments):
        (blocks, *grid), (threads, *block) = arguments[:3], arguments[3:6]
        shared, stream, parameters, extra = arguments[6:]
        assert self.contexts == [CONTEXT] and stream == STREAM and not shared and not extra
        assert blocks > 0 and 0 < threads <= 256 and grid == block == [1, 1]
        module = self.modules[function - 1][1]
        module.allow_data()
        for tensor in self.tensors:
            self.library.allow(c_uint64(tensor.data_ptr()), c_uint64(tensor.nbytes))
        self.library.launch(module.kernel, c_void_p(parameters), blocks, threads)
        if fault := (ctypes.c_char * 200).in_dll(self.library, "fault").value.decode():
            self.faults.append(fault)
            print(fault)
            return ILLEGAL_ADDRESS
        return None

    @contextmanager
    def gpu(self):
        """A pretended GPU whose launches may touch only the tensors that they are given."""
        launch = cuda.CudaKernel.__call__

        def checked(kernel, threads, *arguments):
            self.tensors = [x for x in arguments if torch.is_tensor(x)]
            for tensor in self.tensors:
                assert tensor.device == GPU and tensor.is_contiguous() and tensor.itemsize == 8
            launch(kernel, threads, *arguments)

        self.faults.clear()
        with pretended_device(), mock.patch.object(cuda.CudaKernel, "__call__", checked):
            yield self


def address(function):
    return ctypes.cast(function, c_void_p).value
