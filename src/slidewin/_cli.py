"""The `slidewin` command: `bench`, `report`, `explain` and `info`."""

from __future__ import annotations

import argparse
import math
import platform
import shlex
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import slidewin
from slidewin._bench import chart, machine, peers, runner, suites
from slidewin._bench.case import OPTIONS, Case, parse_case
from slidewin._bench.feeds import random_feeds
from slidewin._bench.job import Request
from slidewin._bench.networks.cases import NETWORK_SUITES, is_file
from slidewin._bench.report import refreshed, render
from slidewin._bench.results import PASSES, Results
from slidewin._runtime import disk_cache
from slidewin._runtime.machine import host_target
from slidewin._runtime.system import hardware
from slidewin._runtime.thread_pool import MAX_THREADS

_DTYPES = ("float32", "float64", "float16", "bfloat16", "uint8", "int8", "int16", "int32")
_SUITES_OF_MODELS = (*NETWORK_SUITES, "scaling")
_CHART_FORMATS = (".svg", ".png", ".pdf")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a result of ours was wrong or a page is stale, and 2 for a bad request."""
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser().parse_args(arguments, argparse.Namespace(command=shlex.join(["slidewin", *arguments])))
    peers.prepare_environment()
    try:
        return int(options.action(options))
    except (ValueError, OSError) as error:
        print(f"slidewin: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _bench(options: argparse.Namespace) -> int:
    _check_outputs(options.chart, options.json)
    has_files = any(map(is_file, options.model))
    own = None if has_files else _own_case(options)
    suite = options.suite or ("own" if own else _implied_suite(options))
    if (suite == "own") != bool(own) and suite != "scaling":
        raise ValueError("a case of your own needs --shape, and no other suite but scaling")
    if (own or suite not in ("models", *_SUITES_OF_MODELS)) and (options.model or options.batch):
        raise ValueError(f"--model and --batch belong to the models suite, and to {', '.join(_SUITES_OF_MODELS)}")
    if options.simulate and (suite != "scaling" or max(options.simulate) > MAX_THREADS):
        raise ValueError(f"--simulate belongs to the scaling suite, and takes up to {MAX_THREADS} threads")
    if suite != "models" and options.compile:
        raise ValueError("--compile belongs to the models suite")
    if options.against is not None and (options.peers or options.chart or not options.against):
        raise ValueError("--against needs a revision or a folder, and goes with neither --peers nor --chart")
    device = _device(options, suite)
    threads = options.threads or (1 if device == "cuda" else slidewin.get_num_threads())
    request = Request(
        suite,
        device,
        threads,
        own,
        patterns=options.only,
        layouts=options.layout,
        dtypes=options.dtype,
        directions=options.directions,
        peers=options.peers,
        seconds=options.time or 0,
        seed=options.seed,
        models=options.model,
        batches=options.batch,
        shapes=options.shape.split(",") if has_files and options.shape else (),
        compiled=options.compile,
        against=options.against or "",
        simulated=options.simulate,
    )
    results = runner.run(request, options.command)
    if options.json:
        results.save(options.json)
    print(render(results))
    if options.chart:
        chart.draw([results], options.chart)
    return any(row.failed for row in results.rows)


def _implied_suite(options: argparse.Namespace) -> str:
    if options.model:
        return "networks" if any(map(is_file, options.model)) else "models"
    return "workloads" if options.device == "cuda" else "stem"


def _own_case(options: argparse.Namespace) -> Case | None:
    texts = [options.shape, options.kernel, options.stride, options.padding, " ".join(options.options)]
    if not (options.op or any(texts)):
        return None
    if not options.shape:
        raise ValueError("a case of your own needs --shape")
    return parse_case("own", options.op or "max_pool", *texts)


def _device(options: argparse.Namespace, suite: str) -> str:
    if options.device != "cuda":
        return "numpy" if options.numpy or suite == "large" or not find_spec("torch") else "cpu"
    if options.numpy:
        raise ValueError("--numpy and --device cuda exclude each other")
    if obstacle := machine.cuda_obstacle():
        raise ValueError(f"--device cuda: {obstacle}")
    return "cuda"


def _check_outputs(chart_path: Path | None, json_path: Path | None = None) -> None:
    """Refuses now what would otherwise fail after minutes of measuring."""
    if chart_path and not find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib")
    if chart_path and chart_path.suffix not in _CHART_FORMATS:
        raise ValueError(f"--chart {chart_path} must end in one of {', '.join(_CHART_FORMATS)}")
    for path in filter(None, (chart_path, json_path)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{path} must name a file in an existing folder")


def _report(options: argparse.Namespace) -> int:
    _check_outputs(options.chart)
    runs = {path.stem: Results.load(path) for path in options.results}
    stale = False
    for path in options.update + options.check:
        page = path.read_text(encoding="utf-8")
        new_page = refreshed(page, runs)
        if new_page != page and path in options.update:
            path.write_text(new_page, encoding="utf-8")
        elif new_page != page:
            print(f"{path} does not match the results", file=sys.stderr)
            stale = True
    if options.chart:
        chart.draw(list(runs.values()), options.chart)
    if not (options.update or options.check or options.chart):
        print("\n\n".join(render(run, options.markdown) for run in runs.values()))
    return stale


def _explain(options: argparse.Namespace) -> int:
    if not find_spec("onnx"):
        raise ValueError("explain needs the onnx package: pip install 'slidewin[onnx]'")
    from slidewin.onnx import InferenceSession, SessionOptions

    session = InferenceSession(options.model, SessionOptions(intra_op_num_threads=options.threads or 0))
    print(session.explain(random_feeds(session.get_inputs(), options.shape)))
    return 0


def _info(options: argparse.Namespace) -> int:
    facts = {"slidewin": slidewin.__version__, "Python": platform.python_version(), "processor": machine.processor()}
    facts |= describe_cpu() if find_spec("llvmlite") else {"CPU kernels": "need llvmlite"}
    facts |= {name: machine.package_version(name) for name in ("numpy", "llvmlite", "torch", "triton", "onnx", "dask")}
    facts["CUDA"] = machine.cuda_obstacle() or machine.gpu()
    facts["peers"] = ", ".join(name for name in peers.PEERS if peers.installed(name)) or "none"
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items()))
    return 0


def describe_cpu() -> dict[str, str]:
    target, files = host_target(), disk_cache.entries()
    megabytes = sum(size for _, size, _ in files) / 2**20
    return {
        "target": f"{target.name} ({target.cpu}; {target.registers} registers of {8 * target.vector_bytes} bits)",
        "CPU cache": f"planned for {target.cache_bytes >> 10} KB a core, in lines of {target.line_bytes} bytes",
        **({"features": " ".join(hardware().arm_features) or "neon only"} if target.name == "neon" else {}),
        "bfloat16": "multiplied in pairs" if target.multiplies_pairs else "widened to float32",
        "threads": str(slidewin.get_num_threads()),
        "cache": f"{disk_cache.directory()} ({len(files)} kernels, {megabytes:.1f} of {disk_cache.MAX_BYTES >> 20} MB)",
    }


def _positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def positive(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slidewin", description=slidewin.__doc__)
    parser.add_argument("--version", action="version", version=slidewin.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    bench = commands.add_parser(
        "bench",
        help="check and time the kernels beside the installed peers",
        epilog="suites:\n" + "\n".join(f"  {name:13} {suite.about}" for name, suite in suites.SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    bench.set_defaults(action=_bench)
    add = bench.add_argument
    add("suite", nargs="?", choices=suites.SUITES, metavar="SUITE", help="one of those below")
    add("-k", "--only", **many, metavar="NAME", help="cases by name, glob or part of a name; in zoo, by kind too")
    add("--layout", **many, choices=("first", "last"), help="where the channels lie in memory")
    add("--dtype", **many, choices=_DTYPES, metavar="DTYPE", help=f"of {', '.join(_DTYPES)}")
    add("--pass", **many, choices=PASSES, dest="directions", help="both is forward plus backward")
    add("--peers", **many, choices=(*peers.PEERS, "all", "none"), metavar="PEER", help="of %(choices)s")
    add("--against", metavar="REV", help="race another version instead of the peers: a git revision, or a folder")
    add("--threads", type=_positive(int), help="for us and for every peer (default: all cores)")
    add("--simulate", **many, type=_positive(int), metavar="THREADS", help="in scaling, the numbers to simulate")
    add("--time", type=_positive(float), metavar="SECONDS", help="for each contender in each case")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--numpy", action="store_true", help="use NumPy arrays even though PyTorch is installed")
    add("--seed", type=int, default=0, help="of the sweeps")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--chart", type=Path, metavar="FILE", help=f"draw the leads, as {', '.join(_CHART_FORMATS)}")
    add = bench.add_argument_group("a case of your own").add_argument
    add("--op", choices=OPTIONS, metavar="OP", help="of %(choices)s (default: max_pool)")
    add(
        "--shape",
        default="",
        help="NxC and 1 to 3 sizes (a norm: 0 to 3), in any layout: 1x64x112x112; for a file x=1x3x64x64,y=1x9",
    )
    add(
        "--kernel",
        default="",
        help="3 or 3x5; the output size of an adaptive pool or an unpool; none for a norm or a shuffle",
    )
    add("--stride", default="", help="default: the kernel for a pool, 1 for a convolution")
    add("--padding", default="", help="on both sides of each axis: 1 or 1x2")
    add(
        "--options",
        **many,
        metavar="NAME=VALUE",
        help="such as dilation=2 ceil_mode=True, bias=True multiplier=2, out=96 groups=2, "
        "training=True activation=gelu, num_groups=32, groups=2 or factor=2",
    )
    add = bench.add_argument_group(f"whole models: the suites models, {', '.join(_SUITES_OF_MODELS)}").add_argument
    add(
        "--model",
        **many,
        metavar="NAME",
        help="any of torchvision's or timm's (timm/NAME where both have the name), or an .onnx file",
    )
    add(
        "--batch",
        **many,
        type=_positive(int),
        help="default: 1; for networks and peak memory 1 and 8; for a training step (--pass both) 8, and in models 4",
    )
    add("--compile", action="store_true", help="in models, also time each under torch.compile")

    report = commands.add_parser("report", help="turn saved results into tables and a chart")
    report.set_defaults(action=_report)
    add = report.add_argument
    add("results", nargs="+", type=Path, metavar="JSON", help="files written by bench --json")
    add("--markdown", action="store_true", help="print Markdown")
    add("--update", **many, type=Path, metavar="PAGE", help="rewrite the marked regions of these Markdown pages")
    add("--check", **many, type=Path, metavar="PAGE", help="fail if --update would change these pages")
    add("--chart", type=Path, metavar="FILE", help="draw the leads: by case for one file, by kind for several")

    explain = commands.add_parser("explain", help="time each step of an ONNX model, on random inputs")
    explain.set_defaults(action=_explain)
    add = explain.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx file")
    add("--shape", **many, metavar="NAME=SIZES", help="for an input whose sizes are symbolic: x=1x3x640x640")
    add("--threads", type=_positive(int), help="default: all cores")

    commands.add_parser("info", help="show the CPU target, threads, cache and back ends").set_defaults(action=_info)
    return parser
