"""Random calls that PyTorch also takes, and PyTorch's answers to them."""

import torch
from torch.nn import functional

import reference
from geometry import between, dense_case, pick, pool_case

POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")


def shared_case(rng, name):
    """The shape (N, C, *spatial) and the options of a call within PyTorch's rules."""
    shape, options = pool_case(rng, name, channels_last=False)
    lengths = shape[2:]
    if name.startswith("adaptive"):
        return shape, {"output_size": tuple(between(rng, 1, length + 2) for length in lengths)}
    sizes = tuple(between(rng, 1, min(length, 5)) for length in lengths)
    options = {
        "kernel_size": sizes,
        "stride": tuple(between(rng, 1, 3) for _ in sizes),
        "padding": tuple(between(rng, 0, size // 2) for size in sizes),
        "ceil_mode": options["ceil_mode"],
    }
    if name == "max_pool":
        options["dilation"] = tuple(between(rng, 1, min(3, n // size)) for n, size in zip(lengths, sizes, strict=True))
    else:
        options["count_include_pad"] = pick(rng, (True, False))
    return shape, options


def pool(name, x, **options):
    return getattr(functional, f"{name}{x.ndim - 2}d")(x, **options)


def conv(x, weight, bias, padding_pairs, stride=1, dilation=1, activation=None, groups=None):
    """For (N, C, *spatial), with a (before, after) pair per axis. Without `groups` it is depthwise."""
    padded = functional.pad(x, [side for pair in reversed(padding_pairs) for side in pair])
    z = getattr(torch, f"conv{x.ndim - 2}d")(padded, weight, bias, stride, 0, dilation, groups or x.shape[1])
    return z if activation is None else getattr(functional, activation)(z)


def shared_conv_case(rng, transposed):
    """A call of `conv` or `conv_transpose` whose padding PyTorch takes: the same on both sides."""
    shape, weight_shape, options = dense_case(rng, transposed, channels_last=False, elements=1000)
    spans = [(size - 1) * step + 1 for size, step in zip(weight_shape[2:], options["dilation"], strict=True)]
    padding = [between(rng, 0, (span - 1) // 2) if transposed else span // 2 + between(rng, 0, 1) for span in spans]
    return shape, weight_shape, {**options, "padding": tuple(padding)}


def same_conv(x, weight, bias, activation=None, channel_axis=None, **options):
    """With slidewin's arguments, for channels-first."""
    z = getattr(functional, f"{reference.conv_name(options)}{weight.ndim - 2}d")(x, weight, bias, **options)
    return z if activation is None else getattr(functional, activation)(z)


def norm(x, running_mean=None, running_var=None, *, num_groups=None, activation=None, **others):
    """With slidewin's arguments, for channels at axis 1."""
    if num_groups is None:
        z = functional.batch_norm(x, running_mean, running_var, **others)
    else:
        z = functional.group_norm(x, num_groups, **others)
    return z if activation is None else getattr(functional, activation)(z)
