"""The command `vlp plan`."""

from dataclasses import asdict
from typing import Any

from vlp.cli.parsing import CommandOutput, Options, command, positive, share, table
from vlp.cli.train import add_recipe
from vlp.utils.console import rate_text, time_text


def add_command(commands: Any) -> None:
    """Add `vlp plan` to the parser."""
    parser = command(
        commands, "plan", _plan, "estimate a run's memory, time and data rates", "Tracing the model"
    )
    add_recipe(parser)
    add = parser.add_argument
    add("--gpus", type=positive, default=1, metavar="N", help="in the whole job (default: 1)")
    add(
        "--gpu",
        type=str.lower,
        choices=("a100", "h100", "h200", "cpu"),
        default="h100",
        metavar="KIND",
        help="%(choices)s; the last is this machine (default: h100)",
    )
    add(
        "--utilisation",
        type=share,
        metavar="SHARE",
        help="of the device's peak FLOP/s that the run is assumed to reach (default: 0.3)",
    )
    add("--samples", type=positive, metavar="N", help="of the data set, where it is not at hand")


def _plan(options: Options) -> CommandOutput:
    from vlp.plan import plan

    assumed = {} if options.utilisation is None else {"utilisation": options.utilisation}
    planned = plan(
        options.recipe,
        options.overrides,
        options.gpus,
        options.gpu,
        samples=options.samples,
        **assumed,
    )
    length = (
        ""
        if planned.days is None
        else f"{_duration(planned.days)} for {planned.steps:,} steps, at "
    )
    workers = f", for {planned.loader_workers:,} workers" if planned.loader_workers else ""
    gflop = planned.flops_per_sample / 1e9
    rows = [
        ("devices", f"{planned.gpus:,} x {planned.gpu}, ZeRO-{planned.zero_stage}"),
        ("model", f"{planned.parameters:,} parameters, {gflop:,.3g} GFLOP for a sample"),
        ("micro-batches", f"{planned.micro_batches:,} of {planned.micro_batch_size:,} in a step"),
        ("memory on a device", f"{planned.memory_gb:.1f} of {planned.device_memory_gb:.0f} GB"),
        (
            "memory on a machine",
            f"{planned.host_memory_gb:.1f} GB, of which {planned.pinned_memory_gb:.1f} pinned",
        ),
        ("time", f"{length}{rate_text(planned.samples_per_s)} samples/s"),
        ("assumed utilisation", f"{planned.utilisation:.0%}"),
        ("reading", f"{planned.read_mb_per_s:,.0f} MB/s"),
        ("decoding", f"{planned.decode_cores:,.1f} cores like this machine's{workers}"),
        ("sent by a device", f"{planned.traffic_gb_per_s:,.2f} GB/s"),
    ]
    lines = [table(rows, left=2), *(f"warning: {warning}" for warning in planned.warnings)]
    return CommandOutput(asdict(planned), "\n".join(lines))


def _duration(days: float) -> str:
    return time_text(days * 86_400) if days < 1 else f"{days:,.1f} days"
