"""What differs between the makers of GPUs. To support another, add a row."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GpuKind:
    """One maker's GPUs, as torch and the operating system show them."""

    name: str
    device_type: str  # as in `torch.device`
    library: str  # its collectives. In lower case, this is torch's name for that backend
    graph_class: str  # what captures a graph, in torch's module for the device
    driver: str  # the name of its shared library, without a version
    set_capture_mode: str  # the driver's function for a thread's capture mode, if it has one
    mpi_query: str  # MPI's function that says whether it can read the GPU's memory
    visible_devices: str  # the variable with which a scheduler hands out GPUs
    device_file: str  # how the paths of the driver's files begin
    waits: str  # a pattern for the native functions in which the host waits for the GPU
    tool: str  # the command that shows the GPUs' health
    blocking_launches: str  # the setting that makes the host wait for each kernel


CUDA = GpuKind(
    name="CUDA",
    device_type="cuda",
    library="NCCL",
    graph_class="CUDAGraph",
    driver="libcuda.so",
    set_capture_mode="cuThreadExchangeStreamCaptureMode",
    mpi_query="MPIX_Query_cuda_support",
    visible_devices="CUDA_VISIBLE_DEVICES",
    device_file="/dev/nvidia",
    waits=r"cu(da)?(Stream|Event|Ctx|Device)Synchronize|cu(da)?Memcpy",
    tool="nvidia-smi",
    blocking_launches="CUDA_LAUNCH_BLOCKING=1",
)
# torch gives AMD's GPUs and their library, RCCL, the names of NVIDIA's.
ROCM = GpuKind(
    name="ROCm",
    device_type="cuda",
    library="NCCL",
    graph_class="CUDAGraph",
    driver="libamdhip64.so",
    set_capture_mode="hipThreadExchangeStreamCaptureMode",
    mpi_query="MPIX_Query_rocm_support",
    visible_devices="ROCR_VISIBLE_DEVICES",
    device_file="/dev/kfd",
    waits=r"hip(Stream|Event|Device)Synchronize|hipMemcpy",
    tool="amd-smi",
    blocking_launches="AMD_SERIALIZE_KERNEL=3",
)
XPU = GpuKind(
    name="XPU",
    device_type="xpu",
    library="XCCL",
    graph_class="XPUGraph",
    driver="libze_loader.so",
    set_capture_mode="",
    mpi_query="MPIX_Query_ze_support",
    visible_devices="ZE_AFFINITY_MASK",
    device_file="/dev/dri/",
    waits=r"ze(Event|CommandList)HostSynchronize|zeCommandQueueSynchronize|ur(Queue|Event)(Finish|Wait)",
    tool="xpu-smi",
    blocking_launches="UR_L0_SERIALIZE=2",
)
GPU_KINDS = {kind.name: kind for kind in (CUDA, ROCM, XPU)}
DEVICE_TYPES = tuple(dict.fromkeys(kind.device_type for kind in GPU_KINDS.values()))
GPU_LIBRARIES = frozenset(kind.library for kind in GPU_KINDS.values())
