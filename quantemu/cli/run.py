"""quantemu run."""

from quantemu.cli.shared import CasePath, Data, Options, Select, Soc, Tensors, console, open_case


def run(
    path: CasePath,
    select: Select = None,
    soc: Soc = None,
    options: Options = None,
    tensors: Tensors = None,
    data: Data = None,
) -> None:
    """Compute a case's golden outputs."""
    for name, tensor in open_case(path, select, soc, options, tensors, data).run().items():
        console().print(name, str(tensor))
