"""A model that has been loaded, with ONNX Runtime's methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from slidewin._explain.table import Explanation
from slidewin._runtime.thread_pool import pool_team
from slidewin._runtime.threads import own_team
from slidewin.onnx._graph import Value
from slidewin.onnx._options import CPU, Provider, RunOptions, SessionOptions, check_options, check_providers
from slidewin.onnx._reader import Source, read
from slidewin.onnx._runner import Runner, Timeline
from slidewin.onnx._signature import ModelMetadata, NodeArg, described
from slidewin.onnx._stages import simplified
from slidewin.onnx._weights import Weights


class InferenceSession:
    """It runs one model, for any number of threads at once, and in any process that is forked from this one.

    If its sizes are all fixed and it begins with a region, that is compiled now. All else waits for a call.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        disabled_optimizers: object = None,
    ) -> None:
        self._options = SessionOptions() if sess_options is None else sess_options
        check_options(self._options)
        check_providers(providers)
        graph, self._signature, self._metadata = read(path_or_bytes, self._options.fixed_sizes)
        threads = int(self._options.intra_op_num_threads)
        team = partial(pool_team, threads) if threads else own_team
        self._weights = Weights(team, self._options.zeroes_denormals, self._options.precision == "bfloat16")
        self._runners = {frozenset[str](): Runner(simplified(graph), self._weights)}
        """There is one for each set of initializers that calls have replaced."""
        self._as_read = graph if self._signature.defaults else None
        del graph  # and with it the constants that have been folded into others
        self._runners[frozenset()].prepare(self._signature.placeholders())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Value]:
        """Returns these outputs, or all. Each is the caller's own, and no later call changes it."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list or None: write [{output_names!r}]")
        outputs = self._signature.outputs
        for name in output_names or ():
            if name not in outputs:
                raise ValueError(f"the model has no output {name!r}; its outputs are {list(outputs)}")
        feeds = self._signature.checked(input_feed)
        runner = self._runner_for(feeds)
        results = dict(zip(runner.graph.outputs, runner.run(feeds, owned=True), strict=True))
        names = list(output_names or runner.graph.outputs)
        return [deepcopy(results[name]) if name in names[:place] else results[name] for place, name in enumerate(names)]

    def explain(self, input_feed: Mapping[str, object]) -> Explanation:
        """Returns where the time of a call goes, and what is left to NumPy, as a list that prints as a table."""
        timeline = Timeline(self._weights.team())

        def call() -> None:
            feeds = self._signature.checked(input_feed)
            with timeline.inside(self):
                self._runner_for(feeds).run(feeds, timeline)

        return timeline.explain(call)

    def _runner_for(self, feeds: Mapping[str, Value]) -> Runner:
        replaced = frozenset([name for name in feeds if name in self._signature.defaults])
        if replaced not in self._runners:
            assert self._as_read is not None
            constants = {name: array for name, array in self._as_read.constants.items() if name not in replaced}
            graph = replace(self._as_read, inputs=tuple(feeds), constants=constants)
            self._runners[replaced] = Runner(simplified(graph), self._weights)
        return self._runners[replaced]

    def get_inputs(self) -> list[NodeArg]:
        return [described(name, each.type) for name, each in self._signature.inputs.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [described(name, each.type) for name, each in self._signature.defaults.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [described(name, kind) for name, kind in self._signature.outputs.items()]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Sequence[Provider] | None = None, provider_options: object = None) -> None:
        check_providers(providers)

    def disable_fallback(self) -> None:
        """There is only one provider."""

    def enable_fallback(self) -> None:
        """There is only one provider."""
