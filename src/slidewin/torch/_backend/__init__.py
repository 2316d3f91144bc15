"""The `torch.compile` back end. PyTorch finds `entry.compile_graph` through the entry point named "slidewin"."""

from __future__ import annotations

from pkgutil import resolve_name

from slidewin._arrays.tensors.versions import private_names

PRIVATE_NAMES = (
    "functorch.compile:default_partition",
    "torch:Tensor._base",
    "torch:Tensor._version",
    "torch:_C._after_ADInplaceOrView_keyset",
    "torch:_C._after_autograd_keyset",
    "torch:_C._autograd._get_current_graph_task_keep_graph",
    "torch:_C._dispatch_get_all_op_names",
    "torch:_C._nn.pad",
    "torch:_C._select_conv_backend",
    "torch:_fused_adagrad_",
    "torch:_fused_adam_",
    "torch:_fused_adamw_",
    "torch:_fused_sgd_",
    "torch._decomp:get_decompositions",
    "torch._dynamo.backends.common:aot_autograd",
    "torch._dynamo.backends.registry:_COMPILER_FNS",
    "torch._guards:TracingContext",
    "torch._ops:OpOverload",
    "torch._ops:OperatorBase",
    "torch._prims_common:is_contiguous_or_false",
    "torch._prims_common:suggest_memory_format",
    "torch.fx.experimental.proxy_tensor:set_original_aten_op",
    "torch.utils._pytree:tree_leaves",
)
"""What the back end needs of PyTorch's private parts. If one is missing, loading it fails with a clear error."""

with private_names():
    for _name in PRIVATE_NAMES:
        resolve_name(_name)
