"""Makes torch's CPU build look like a CUDA build with one GPU, in every process of an environment.

A `.pth` file imports this as Python starts. When a process later imports torch, this loads the
compiled simulation, and adds to `torch._C` what a CUDA build has there. So torch's own Python code
in `torch.cuda` and `torch.distributed` runs as it is.
"""

import ctypes
import functools
import importlib.machinery
import importlib.util
import sys
from types import SimpleNamespace

LIBRARY = f"{sys.prefix}/lib/libcuda.so.1"
CYCLES_PER_SECOND = 2e9


@functools.cache
def compiled():
    loader = importlib.machinery.ExtensionFileLoader("simulated_device", LIBRARY)
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    return module


def add_cuda():
    import torch

    device = compiled()
    properties = SimpleNamespace(name="Simulated GPU", uuid="GPU-0", major=9, minor=0)

    def as_stream(stream_id):
        cuda = int(torch._C._autograd.DeviceType.CUDA)
        return stream_id, 0, cuda

    class Stream(torch.Stream):
        def __new__(cls, priority=0, stream_id=None, stream_ptr=None, **_):
            given = stream_ptr if stream_id is None else stream_id
            return super().__new__(cls, *as_stream(given if given is not None else new_id()))

        cuda_stream = torch.Stream.stream_id

    def new_id():
        torch.cuda.init()
        return device.next_stream_id()

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, **_):
            event = super().__new__(cls, "cuda", enable_timing=enable_timing)
            # torch.Event takes no time to an event of a subclass, although CUDA's own class does.
            event.timer = torch.Event("cuda", enable_timing=True) if enable_timing else None
            return event

        def record(self, stream):
            if self.timer:
                self.timer.record(stream)
            super().record(stream)

        def elapsed_time(self, end):
            return self.timer.elapsed_time(end.timer)

    def start():
        if not device.device_count():
            raise RuntimeError("No CUDA GPUs are available")
        device.start()
        torch.cuda.default_generators = (device.default_generator(),)
        torch.cuda._get_device_properties = lambda index: properties

    def set_device(index):
        if index > 0:
            raise RuntimeError("CUDA error: invalid device ordinal")
        torch.cuda.init()
        return 0

    def resize(storage, size, on_the_host=torch._C.StorageBase.resize_):
        (device.resize_storage if storage.is_cuda else on_the_host)(storage, size)
        return storage

    def new_storage(cls, *args, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()
        options |= {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **options)

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.__new__ = new_storage
    vars(torch._C).update(
        _has_cuda=True,
        _CudaStreamBase=Stream,
        _CudaEventBase=Event,
        _CUDAGraph=device.Graph,
        _cuda_init=start,
        _cuda_isInBadFork=device.is_forked,
        _cuda_getDeviceCount=device.device_count,
        _cuda_getDevice=lambda: 0,
        _cuda_setDevice=set_device,
        _cuda_exchangeDevice=lambda index: set_device(index),  # the compiler wants two functions
        _cuda_maybeExchangeDevice=lambda index: set_device(index),
        _cuda_getCurrentStream=lambda index: as_stream(device.stream_id()),
        _cuda_getCurrentRawStream=lambda index: device.stream_id(),
        _cuda_getDefaultStream=lambda index: as_stream(0),
        _cuda_setStream=lambda stream_id, **_: device.set_stream_id(stream_id),
        _cuda_isCurrentStreamCapturing=device.is_capturing,
        _cuda_synchronize=device.synchronize,
        _cuda_sleep=lambda cycles: device.sleep(cycles / CYCLES_PER_SECOND),
        _cuda_emptyCache=lambda: None,
        _nccl_version=lambda: 2 << 32 | 28 << 16,
        _nccl_version_suffix=lambda: b"",
        _host_emptyCache=lambda: None,
        _graph_pool_handle=lambda: (0, 1),
        _cudart=SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: device.pin(address, size) or 0,
            cudaHostUnregister=lambda address: device.unpin(address) or 0,
        ),
    )


def add_nccl():
    bindings = sys.modules["torch._C._distributed_c10d"]
    compiled().bind_nccl(bindings)
    bindings._DEFAULT_PG_NCCL_TIMEOUT = bindings.ProcessGroupNCCL.Options()._timeout


class ImportHook:
    """Runs each step just before Python imports the module that needs it."""

    steps = {  # noqa: RUF012
        "torch._C": lambda: ctypes.CDLL(LIBRARY),
        "torch.cuda": add_cuda,
        "torch.distributed.distributed_c10d": add_nccl,
    }

    def find_spec(self, name, path, target=None):
        self.steps.pop(name, lambda: None)()


sys.meta_path.insert(0, ImportHook())
