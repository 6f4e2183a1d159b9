"""This module holds all that differs from one engine or provider to the next.

The layers above read these records, so they need not know any engine or provider by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Setting = tuple[str, str]  # KEY and VALUE, in the grammar of sides
QUIET = "session.intra_op.allow_spinning"  # a config entry; with 0, idle threads sleep


@dataclass(frozen=True)
class Engine:
    """An Engine describes a library or program that runs models, such as ONNX Runtime or OpenVINO."""

    label: str
    module: str  # in standalone/engines
    session_class: str
    packages: tuple[str, ...]  # what its interpreter needs besides numpy
    imports: tuple[str, ...] = ()  # modules to import ahead of time, before a script runs
    # With these modules imported, a process can still be forked. If there are none, each worker is a new interpreter.
    in_template: tuple[str, ...] = ()
    repository: str = ""  # on GitHub, where its bugs are reported
    optimizes: bool = False  # it takes opt=, disable=, config. and ops=, and has releases for ort=
    records: bool = False  # it tells the types of computed values, so it can record them
    has_sessions: bool = True  # False for the user's command, which judges each model itself
    builds_for_feeds: bool = False  # it must know the shapes of the feeds, and the outputs' types, to open a model
    takes_one_file: bool = False  # if so, a candidate cannot refer to the user's weight files
    starts_processes: bool = False  # if so, those processes must end with its worker
    sets_cores: bool = False  # it takes cores=
    can_be_measured: bool = False  # the time and the memory of its worker are those of the model
    worker_config: Mapping[str, str] = field(default_factory=dict)  # config entries for our workers only
    unloadable: Mapping[str, str] = field(default_factory=dict)  # errors that are no failure, each with its fix


ONNX_RUNTIME = Engine(
    "ONNX Runtime",
    "onnx_runtime",
    "OnnxRuntime",
    ("onnxruntime",),
    imports=("onnxruntime",),
    in_template=("onnxruntime",),
    repository="microsoft/onnxruntime",
    optimizes=True,
    records=True,
    sets_cores=True,
    can_be_measured=True,
    # Idle threads that spin would take the cores from the other side. Neither key changes a result.
    worker_config={"session.record_ep_graph_assignment_info": "1", QUIET: "0"},
    unloadable={
        r"is not a registered function/op|No Op registered": "name its library with ops=LIBRARY in --target",
        r"opset \d+ is under development|Current official support for domain": "export it with an older opset",
        r"Unsupported model IR version": "save it with an older IR version, or upgrade ONNX Runtime",
        r"cannot use the graph capture feature": "a CUDA graph needs every node on the GPU, so leave that option out",
    },
)
ONNX_REFERENCE = Engine(
    "ONNX",
    "onnx_reference",
    "OnnxReference",
    ("onnx",),
    in_template=("onnx",),
    repository="onnx/onnx",
    unloadable={r"No implementation for operator|Unknown domain": "its evaluator lacks an operator; use another side"},
)
NATIVE_TENSORRT = Engine(
    "TensorRT",
    "tensorrt_native",
    "TensorRt",
    ("polygraphy", "tensorrt (or tensorrt-rtx)"),
    repository="NVIDIA/TensorRT",
    builds_for_feeds=True,
)
NATIVE_OPENVINO = Engine(
    "OpenVINO",
    "openvino_native",
    "OpenVino",
    ("openvino",),
    repository="openvinotoolkit/openvino",
    sets_cores=True,
    can_be_measured=True,
)
WEB_RUNTIME = Engine(
    "ONNX Runtime Web",
    "web",
    "Web",
    ('playwright: pip install "ortreduce[web]"',),
    imports=("playwright.sync_api",),
    repository=ONNX_RUNTIME.repository,
    optimizes=True,
    takes_one_file=True,
    starts_processes=True,
    unloadable={
        **ONNX_RUNTIME.unloadable,
        r"external data file": "a model for the browser must be under 1 GiB here",
        r"^invalid input '": "it takes no value for an input that has a default, so leave that out of your samples",
    },
)
USERS_PROGRAM = Engine(
    "your program", "program", "Program", (), builds_for_feeds=True, takes_one_file=True, starts_processes=True
)
PYTORCH = Engine("PyTorch", "pytorch", "PyTorch", ("torch: pip install torch, or name another with --torch-python",))
COMMAND = Engine("your command", "command", "", (), has_sessions=False)


class Patience(NamedTuple):
    """A run counts as hung after `seconds`, plus `times_reference` times as long as the reference took."""

    seconds: float
    times_reference: float


class Precision(NamedTuple):
    """A Precision describes how a provider may compute float32 tensors in a coarser type."""

    default: str = ""  # FLOAT16, BFLOAT16, INT8, ASK_ENGINE, or "" for float32
    switches: Mapping[str, str] = {}  # options that allow a type
    named_by: str = ""  # an option whose value is a type
    exact: tuple[Setting, ...] = ()  # each of these means float32
    by_device: tuple[tuple[str, str, str], ...] = ()  # an option, a pattern in its value, and the default there
    # With these settings and the switches off, it computes in the model's own types. None if no settings do that.
    strongly_typed: tuple[Setting, ...] | None = None


class Cache(NamedTuple):
    """A Cache describes a folder that a provider reads and writes."""

    folder: str  # the option that names it
    switch: str = ""  # the option that turns it on; without one, naming the folder does
    files: str = ".*"  # a pattern for its files, since by default they may lie in the current folder


FLOAT16, BFLOAT16, INT8 = "float16", "bfloat16", "int8"
ASK_ENGINE = "depends on the device"
GPU_PATIENCE = Patience(60, 100)  # GPUs compile kernels at first use


@dataclass(frozen=True)
class Provider:
    """A Provider describes what the first word of a side names: a provider of ONNX Runtime, or another engine."""

    label: str
    engine: Engine = ONNX_RUNTIME
    full_name: str = ""  # as ONNX Runtime spells it
    logged_as: tuple[str, ...] = ()  # other names that it has in a list of placements
    takes_options: bool = True
    distribution: str = "onnxruntime"  # the package that has it
    plugin: str = ""  # the package that adds it, if any
    on_nvidia: bool = False
    libraries: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # those to report, with their packages
    start_advice: str = "check its options, libraries and drivers"
    patience: Patience = GPU_PATIENCE
    # Whether it can read weights from another folder. A provider that compiles a partition looks beside the model.
    maps_weights: bool = False
    builds: bool = False  # each session builds for seconds or minutes
    survives_errors: bool = False  # after some device errors, every later call in the process fails too
    leaves_to_cpu: bool = True  # single nodes can be placed on the CPU instead
    behind: str = ""  # the provider that takes the nodes which it leaves
    variable_prefix: str = ""  # the prefix of the environment variables that stand in for its options
    odd_variables: Mapping[str, str] = field(default_factory=dict)  # for options whose variable is named otherwise
    precision: Precision = field(default_factory=Precision)
    tf32_off: Setting | None = None
    exact_operands: Setting | None = None  # keeps it from rounding to 8 bits what it multiplies by quantized weights
    switches: tuple[Setting, ...] = ()  # settings that are worth trying as a workaround
    savers: tuple[Setting, ...] = ()  # settings that may save memory
    in_step: Setting | None = None  # makes it wait for each kernel, so that a profile has their times
    no_saturation: Setting | None = None  # keeps its sums of 8-bit products from saturating, as it documents they may
    profile_keys: tuple[str, ...] = ()  # the options for the least, the usual and the largest shapes
    for_one_model: str = ""  # a pattern for the settings that candidates must not get
    dumps: str = ""  # a pattern for the settings that write the model somewhere; no session of ours gets them
    engine_cache: Cache | None = None
    timing_cache: Cache | None = None
    graph_switch: str = ""  # the option that replays a run's kernels
    # With these variables a process opens the device sooner, but has its streams' kernels run one after the other.
    quick_start: Mapping[str, str] = field(default_factory=dict)
    keep_device: Setting | None = None  # keeps the device open, so that later sessions need not start it

    @property
    def is_slow_to_start(self) -> bool:
        """Whether opening its device takes longer than the session of a few nodes does."""
        return self.on_nvidia and not self.builds


GPU_PACKAGE = "onnxruntime-gpu"
CUDNN = {"cuDNN": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12")}
NO_TF32_ANYWHERE = ("env.NVIDIA_TF32_OVERRIDE", "0")
ON_CPU_KEY = "config.session.name_based_layer_assignment"  # old releases ignore it
CPU, TENSORRT, SPECIFICATION, CHECK, TORCH = "cpu", "tensorrt", "onnx-reference", "--check", "--original"
WEB, PROGRAM = "web", "program"
SECOND_ENGINE = "openvino-native"  # it shares no kernel with ONNX Runtime, and runs what ONNX's evaluator cannot
PROVIDERS = {
    CPU: Provider(
        "Default CPU",
        full_name="CPUExecutionProvider",
        takes_options=False,
        patience=Patience(10, 50),
        maps_weights=True,
        survives_errors=True,
        leaves_to_cpu=False,
        exact_operands=("config.session.qdq_matmulnbits_accuracy_level", "1"),
        switches=(("config.session.disable_prepacking", "1"),),
        savers=(("mem_pattern", "0"), ("arena", "0")),
        no_saturation=("config.session.x64quantprecision", "1"),
    ),
    "cuda": Provider(
        "CUDA",
        full_name="CUDAExecutionProvider",
        distribution=GPU_PACKAGE,
        on_nvidia=True,
        libraries=CUDNN,
        start_advice='install its libraries with the extra, as in pip install ".[cuda]", and check the driver with '
        "nvidia-smi",
        maps_weights=True,
        tf32_off=("use_tf32", "0"),
        graph_switch="enable_cuda_graph",
        savers=(
            ("arena_extend_strategy", "kSameAsRequested"),
            ("cudnn_conv_use_max_workspace", "0"),
            ("mem_pattern", "0"),
        ),
        in_step=("env.CUDA_LAUNCH_BLOCKING", "1"),
        quick_start={"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        switches=(("prefer_nhwc", "1"), ("cudnn_conv_algo_search", "HEURISTIC"), ("sdpa_kernel", "16")),
    ),
    TENSORRT: Provider(
        "TensorRT",
        full_name="TensorrtExecutionProvider",
        distribution=GPU_PACKAGE,
        on_nvidia=True,
        libraries=CUDNN,
        start_advice="check CUDA's libraries, and the driver with nvidia-smi",
        patience=Patience(600, 1000),
        builds=True,
        behind="cuda",
        variable_prefix="ORT_TENSORRT_",
        odd_variables={"trt_engine_cache_path": "CACHE_PATH", "trt_timing_cache_path": "GLOBAL_CACHE_PATH"},
        precision=Precision(
            switches={"trt_fp16_enable": FLOAT16, "trt_bf16_enable": BFLOAT16, "trt_int8_enable": INT8},
            strongly_typed=(),
        ),
        tf32_off=NO_TF32_ANYWHERE,
        profile_keys=("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"),
        # The engine cache is keyed by names alone, so it would serve one candidate's engine to the next. A minimum
        # subgraph size would send small candidates to CUDA.
        for_one_model=r"(trt_|env\.ORT_TENSORRT_)(engine_(cache|decryption)_\w+|cache_(path|prefix)|weight_stripped_\w+"
        r"|onnx_model_folder_path|profile_\w+_shapes|min_subgraph_size)",
        dumps=r"(trt_|env\.ORT_TENSORRT_)(dump|ep_context)_\w+|env\.ORT_(DUMP_)?EP_CONTEXT_\w+",
        engine_cache=Cache("trt_engine_cache_path", "trt_engine_cache_enable", r".*\.(engine|profile|encrypted)"),
        timing_cache=Cache("trt_timing_cache_path", "trt_timing_cache_enable", r".*\.timing"),
        graph_switch="trt_cuda_graph_enable",
        switches=(("trt_builder_optimization_level", "0"),),
    ),
    "webgpu": Provider(
        "WebGPU",
        full_name="WebGpuExecutionProvider",
        plugin="onnxruntime-ep-webgpu",
        maps_weights=True,
        switches=(("preferredLayout", "NCHW"),),
        keep_device=("preserveDevice", "1"),
    ),
    "openvino": Provider(
        "OpenVINO",
        full_name="OpenVINOExecutionProvider",
        plugin="onnxruntime-ep-openvino",
        precision=Precision(
            named_by="precision",
            exact=(("precision", "FP32"), ("precision", "ACCURACY")),
            by_device=(("device_type", "_FP32", ""), ("device_type", "GPU|NPU", FLOAT16)),
        ),
        for_one_model="cache_dir",
        engine_cache=Cache("cache_dir"),
    ),
    "nv_tensorrt_rtx": Provider(
        "TensorRT-RTX",
        full_name="NvTensorRTRTXExecutionProvider",
        plugin="onnxruntime-ep-nv-tensorrt-rtx-cu13",
        on_nvidia=True,
        patience=Patience(600, 1000),
        builds=True,
        profile_keys=("nv_profile_min_shapes", "nv_profile_opt_shapes", "nv_profile_max_shapes"),
        for_one_model=r"nv_(profile_\w+_shapes|runtime_cache_path)",
        dumps="nv_dump_subgraphs",
        engine_cache=Cache("nv_runtime_cache_path"),
        switches=(("enable_cuda_graph", "0"),),  # it is on by default
    ),
    "coreml": Provider(
        "CoreML",
        full_name="CoreMLExecutionProvider",
        precision=Precision(FLOAT16, exact=(("MLComputeUnits", "CPUOnly"),)),
        for_one_model="ModelCacheDirectory",
        engine_cache=Cache("ModelCacheDirectory"),
    ),
    "qnn": Provider(
        "QNN",
        full_name="QNNExecutionProvider",
        plugin="onnxruntime-qnn",
        # The NPU computes in float16 whatever enable_htp_fp16_precision says.
        precision=Precision(
            FLOAT16,
            switches={"htp_bf16_enable": BFLOAT16},
            by_device=(("backend_type", "cpu", ""), ("backend_path", "QnnCpu", "")),
        ),
    ),
    "tensorrt-native": Provider(
        "TensorRT",
        NATIVE_TENSORRT,
        on_nvidia=True,
        libraries=CUDNN,
        start_advice="without a GPU that it supports, add build_only=1",
        patience=Patience(600, 1000),
        builds=True,
        precision=Precision(
            switches={"fp16": FLOAT16, "bf16": BFLOAT16, "int8": INT8}, strongly_typed=(("strongly_typed", "1"),)
        ),
        tf32_off=("tf32", "0"),
        switches=(("builder_optimization_level", "0"),),
        profile_keys=("min_shapes", "opt_shapes", "max_shapes"),
        for_one_model=r"(min|opt|max)_shapes",
        timing_cache=Cache("timing_cache", files="timings"),
    ),
    "openvino-native": Provider(
        "OpenVINO",
        NATIVE_OPENVINO,
        start_advice="check device= and its drivers",
        survives_errors=True,
        precision=Precision(
            ASK_ENGINE,
            named_by="INFERENCE_PRECISION_HINT",
            exact=(("INFERENCE_PRECISION_HINT", "f32"), ("EXECUTION_MODE_HINT", "ACCURACY")),
        ),
        exact_operands=("DYNAMIC_QUANTIZATION_GROUP_SIZE", "0"),
        for_one_model="CACHE_DIR",  # it would fill with subgraphs of the private model
        engine_cache=Cache("CACHE_DIR"),
    ),
    SPECIFICATION: Provider(
        "onnx.reference", ONNX_REFERENCE, takes_options=False, patience=Patience(60, 10_000), survives_errors=True
    ),
    WEB: Provider(
        "the browser",
        WEB_RUNTIME,
        distribution="onnxruntime-web",
        start_advice="check backend= and build=",
        survives_errors=True,  # the engine opens a new page
        logged_as=("js", "webgpu"),
        switches=(("preferredLayout", "NCHW"), ("build", "native")),
    ),
    CHECK: Provider("your command", COMMAND),
    PROGRAM: Provider("your program", USERS_PROGRAM, survives_errors=True),
    TORCH: Provider("PyTorch", PYTORCH),
}
ALIASES = {"trt": "tensorrt", "nvtensorrtrtx": "nv_tensorrt_rtx"}
NAMES = [name for name in PROVIDERS if name not in (CHECK, PROGRAM, TORCH)]  # those that a user can type
GRAMMAR = f"""\
A SIDE is one way to run a model: PROVIDER[,KEY=VALUE...], such as cuda,use_tf32=0 or cpu,ort=1.20.1.
  providers  {", ".join(name for name in NAMES if PROVIDERS[name].engine is ONNX_RUNTIME)}, or any other
  engines    {", ".join(name for name in NAMES if PROVIDERS[name].engine is not ONNX_RUNTIME)}
  keys       opt=none|basic|extended|all, python=PATH, ort=VERSION, env.NAME=VALUE,
             config.KEY=VALUE, disable=OPTIMIZER, ops=LIBRARY, io=binding, threads=N,
             cores=N, arena=0, mem_pattern=0, build_only=1, or a provider option
  web        backend=wasm|webgpu, build=jsep|native, preferredLayout=NCHW, ort=VERSION, browser=PATH
"""
DEFAULT_REFERENCE = f"{CPU},opt=none"


def provider(name: str) -> Provider:
    """Return the record for a name. An unknown name is taken for a provider of ONNX Runtime with default facts."""
    return PROVIDERS.get(name) or Provider(name, precision=Precision(named_by="precision"))
