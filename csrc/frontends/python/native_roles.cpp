#include "native_roles.h"

#include <array>
#include <map>
#include <ranges>

#include "../../ir/node_filter.h"

namespace cudagraph_ext::detail {
namespace {

using enum NativeRole;

struct Row {
  NativeRole role;
  std::string_view owner;  ///< A glob for the module or the class.
  std::string_view names;  ///< Globs, parted by spaces. A class is called as its `__new__`.
};

// The first row that matches counts.
constexpr Row kRows[] = {
    // Python
    {Prints, "builtins", "print"},
    {Prints, "_io.*", "write writelines"},
    {UsesThreads, "_thread", "start_*"},
    {UsesThreads, "_queue.*", "*"},
    {DrawsInPython, "_random.*", "*"},
    {DrawsInPython, "posix", "urandom getrandom"},
    {Identifies, "builtins", "id hash"},
    {GetsAttribute, "builtins", "getattr hasattr vars"},
    {Warns, "_warnings", "warn warn_explicit"},
    {Unknown, "builtins", "input breakpoint"},
    {Unknown, "functools._lru_cache_wrapper", "cache_info cache_clear"},
    {Pure, "",
     "builtins.* math.* cmath.* _operator.* operator.* itertools.* _functools.* functools.* "
     "_collections.* collections.* _bisect.* _heapq.* _statistics.* array.* _struct.* _json.* "
     "_string.* _codecs.* unicodedata.* binascii.* _sre.* re.* _abc.* _typing.* typing.* types.* "
     "_weakref.* weakref.* _contextvars.* _warnings.* _thread._local.* datetime.timedelta.* "
     "posix.fspath posix._path_normpath gc.collect"},
    {Pure, "sys",
     "_getframemodulename getrecursionlimit intern exc_info exception audit getsizeof "
     "get*encoding"},
    {Pure, "_ctypes", "byref sizeof addressof alignment POINTER pointer"},
    {Pure, "_ctypes.*", "__new__ from_param"},
    {Plumbing, "", "_thread.*lock* _thread.RLock* _imp.* sys._getframe _ctypes.dlopen"},

    // torch: what is looked at more closely
    {AsksIfCapturing, "torch._C", "_cuda_isCurrentStreamCapturing"},
    {AsksIfCapturing, "torch.Stream", "is_capturing"},
    {Waits, "torch._C",
     "_cuda_synchronize _accelerator_synchronizeDevice _cuda_emptyCache _accelerator_emptyCache"},
    {Waits, "torch._C._Cuda*Base", "synchronize query elapsed_time"},
    {Waits, "torch.Stream", "synchronize query"},
    {Waits, "torch.Event", "synchronize query elapsed_time"},
    {RecordsEvent, "torch._C._CudaEventBase", "record"},
    {AwaitsEvent, "torch._C._CudaEventBase", "wait"},
    {AwaitsEvent, "torch.Stream", "wait_stream"},
    {SetsStream, "torch._C", "_cuda_setStream _accelerator_setStream"},
    {SetsStream, "torch.Stream", "__enter__ __exit__"},
    {Seeds, "torch._C.Generator", "manual_seed seed set_offset get_offset __new__ graphsafe_*"},
    {SavesSeed, "torch._C.Generator", "set_state get_state initial_seed"},
    {Reads, "torch._C.TensorBase", "item"},
    {TakesAddress, "torch._C.TensorBase", "data_ptr const_data_ptr"},
    {TakesStorage, "torch._C.TensorBase", "untyped_storage storage_offset _is_view is_set_to"},
    {Launches, "torch._C", "_cuda_sleep"},
    {Launches, "torch._C._StaticCudaLauncher", "_launch_kernel"},
    {Unknown, "torch._C._VariableFunctionsClass", "from_file"},
    {Unknown, "torch._C.TensorBase", "share_memory_"},

    // torch: operators, and values
    {Pure, "torch._ops.*", "*"},
    {Pure, "torch._C",
     "TensorBase.* _VariableFunctionsClass.* _nn.* _fft.* _linalg.* _special.* _sparse.* "
     "_FunctionBase.* _Cuda*Base.__new__ _dynamo.guards.* _nvtx.* __call__ _infer_size "
     "_has_torch_function* _log_api_usage_once _get_tracing_state _is_tracing _increment_version "
     "_are_functorch_transforms_active _functorch.is_* _len_torch_*_stack _get_dispatch_mode "
     "_is_torch_function_*enabled DisableTorchFunction* _disabled_torch_*_impl "
     "_get_privateuse1_backend_name _get_cpu_capability _LegacyVariableBase.__new__ _is_alias_of"},
    {Pure, "torch", "Size.* device.* dtype.* finfo.* iinfo.* return_types.* *Tensor.__new__"},
    {Pure, "torch", "Stream.__new__ Stream.__eq__ Event.__new__ _C._CudaStreamBase.__eq__"},
    {Pure, "torch.*Storage*", "__new__ nbytes size element_size data_ptr copy_"},
    {Pure, "torch._C._distributed_c10d", "rank size wait name"},
    // The modes and flags of wrapper/modes.cpp.
    {Pure, "torch._C",
     "is_grad_enabled _set_grad_enabled is_inference_mode_enabled is_anomaly_* *autocast* "
     "get_default_dtype _set_default_dtype _get_default_device _?et_deterministic_* _?et_cudnn_* "
     "_cuda_?et_cudnn_benchmark_limit _?et_mkldnn_enabled _?et_cublas_* _?et_*sdp* "
     "_?et_fp32_precision_* _?et_float32_matmul_precision _?et_*_preferred_backend "
     "_?et_sm_carveout_experimental _cuda_tunableop_is_enabled _?et_cublaslt_prefer_grouped_gemm "
     "_cuda_getCublas*WorkspaceSize _get_native_aot_*"},
    // Devices and streams. A call must leave the current ones as they were.
    {Pure, "torch._C",
     "_cuda_getDevice* _cuda_setDevice _cuda_*xchangeDevice _cuda_isInBadFork _cuda_get*Stream "
     "_cuda_getCurrentBlasHandle _cuda_canDeviceAccessPeer "
     "_cuda_getCompiledVersion _cuda_getArchFlags _cuda_hasPrimaryContext _cudnn.get*Version* "
     "_accelerator_getAccelerator _accelerator_getDeviceIndex _accelerator_getStream "
     "_accelerator_*xchangeDevice _get_accelerator _can_use_*_attention _SDPAParams.* SDPBackend.* "
     "_SDPBackend.* _is_flash_attention_available _mps_is_available _xpu_getDeviceCount"},
    {Pure, "torch.cuda", "_get_device_properties"},
    {Unknown, "torch._C._distributed_c10d", "get set add compare_set check delete_key"},
    {Torchs, "torch", "*"},

    // Others
    {DrawsInNumpy, "numpy.random", "*"},
    {Unknown, "numpy", "*fromfile *tofile *.dump datetime64.*"},
    {Pure, "", "numpy.* optree.* pydantic_core.* cupy.cuda.stream.*"},
    {Pure, "triton._C.libtriton", "native_specialize_impl"},  // Called from generated code.
    {Extension, "", "cupy._core.raw.RawKernel.__call__ cupy.cuda.function.Function.__call__"},
};

std::optional<NativeRole> search_rows(std::string_view name) {
  for (const Row& row : kRows) {
    const std::string owner = row.owner.empty() ? "" : std::string(row.owner) + ".";
    if (!glob_matches(owner + "*", name)) continue;
    for (const auto part : std::views::split(row.names, ' ')) {
      if (glob_matches(owner + std::string(part.begin(), part.end()), name)) return row.role;
    }
  }
  return std::nullopt;
}

}  // namespace

// A search takes longer than most operators, and every capture asks again. The GIL guards this.
std::optional<NativeRole> listed_role(std::string_view name) {
  static auto& known = *new std::map<std::string, std::optional<NativeRole>, std::less<>>;
  auto found = known.find(name);
  if (found == known.end()) found = known.emplace(name, search_rows(name)).first;
  return found->second;
}

}  // namespace cudagraph_ext::detail
