"""Comparing a case's dumped outputs with its golden ones."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantemu import _kernels
from quantemu.cases import Case, CaseError, CaseTensor, Tolerance
from quantemu.cases.atomic import write_files
from quantemu.cases.attributes import is_int
from quantemu.cases.case import StrPath
from quantemu.cases.dtypes import dtype_name
from quantemu.cases.errors import listing
from quantemu.diagnosis.causes import Cause, Search, find_causes
from quantemu.diagnosis.differences import Difference, measure
from quantemu.diagnosis.dumps import Dump, Dumps, files_of, load_dump, name_dumps
from quantemu.diagnosis.outputs import Output
from quantemu.diagnosis.records import case_record, plain
from quantemu.diagnosis.tensors import logical_outputs, owned_rows
from quantemu.diagnosis.verdicts import RULES, Tolerances, rule_name


@dataclass(frozen=True)
class Comparison:
    case: Case = field(repr=False)
    verdict: str  # the rule that `match` goes by
    outputs: dict[str, Difference]
    causes: tuple[Cause, ...]  # those that give the whole dump or, failing that, a part of it
    tried: tuple[str, ...]  # the names of the causes that could apply to this call
    split_k: str | None  # if split-K could apply, and no cause gives the whole dump: how well it would fit
    notes: tuple[str, ...]
    files: tuple[Path, ...] = field(repr=False)  # of the dumps

    @property
    def exact(self) -> bool:
        return not any(output.mismatches for output in self.outputs.values())

    @property
    def match(self) -> bool:
        """Whether no output fails the verdict. One whose dtype the rule doesn't cover must have equal bits."""
        verdicts = (output.verdicts for output in self.outputs.values())
        return all(each.get(self.verdict, each["binary"]).outcome != "fail" for each in verdicts)

    @property
    def explained(self) -> bool:
        return any(cause.complete for cause in self.causes)

    def to_dict(self) -> dict[str, Any]:
        record = {
            **case_record(self.case),
            "exact": self.exact,
            "verdict": self.verdict,
            "match": self.match,
            "outputs": {name: _output_record(output) for name, output in self.outputs.items()},
            "explained": self.explained,
            "causes": self.causes,
            "tried": self.tried,
            "split_k": self.split_k,
            "notes": self.notes,
        }
        return dict(plain(record))

    def save_map(self, path: StrPath, *, force: bool = False) -> None:
        """Draw where the outputs differ, as a PNG. An earlier map is replaced, and another file only with `force`."""
        check_map(Path(path), force)
        from quantemu.diagnosis.mismatch_map import png

        write_files({Path(path): png(list(self.outputs.values()))}, replace=True, keep=(*self.case.files, *self.files))


def check_map(path: Path, force: bool) -> None:
    """Raise unless a map can be drawn, and may be written to `path`."""
    if path.suffix.lower() != ".png":
        raise CaseError(f"the map's file must end in .png, got {str(path)!r}")
    try:
        from quantemu.diagnosis.mismatch_map import is_map
    except ModuleNotFoundError as error:
        raise CaseError(f"drawing a map needs {error.name}: in quantemu's clone, pip install '.[plot]'") from None
    if os.path.lexists(path) and not (force or is_map(path)):
        raise CaseError(f"{path} already exists; write somewhere else, or replace it with --force")


def check_settings(
    verdict: str, *, rtol: float | None, ptol: float | None, atol: float | None, level: str, worst: int
) -> tuple[str, Tolerances]:
    """Return the rule's proper name and the tolerances, if these settings of `compare` are valid."""
    if not is_int(worst) or worst < 0:
        raise CaseError(f"worst must be an integer from 0, got {worst!r}")
    return rule_name(verdict), Tolerances(rtol, ptol, atol, level)


def _output_record(output: Difference) -> dict[str, Any]:
    names = ("shape", "compared", "mismatches", "other_nans", "histogram", "spans", "worst", "verdicts")
    return {"dtype": dtype_name(output.dtype), **{name: getattr(output, name) for name in names}}


def _read(case: Case, dumps: Mapping[str, Dump]) -> dict[str, CaseTensor]:
    return {name: load_dump(case, name, dumps[name]) for name in case.outputs if name in dumps}


def _check_rule(rule: str, outputs: Sequence[Output], has_third: bool) -> None:
    if rule == "cross_check" and not has_third:
        raise CaseError("the verdict cross_check needs a third result, from other hardware; pass --third")
    if not any(output.dtype in RULES[rule].dtypes for output in outputs):
        covered, seen = listing(map(dtype_name, RULES[rule].dtypes)), listing(dtype_name(o.dtype) for o in outputs)
        raise CaseError(f"the verdict {rule} is for outputs of {covered}, got {seen}")


def _notes(case: Case, dumped: Mapping[str, object], owned: int | None) -> tuple[str, ...]:
    notes = [f"{name} has no dump, and was not compared." for name in case.outputs if name not in dumped]
    if owned is not None and owned < case.outputs["y"].shape[0]:
        notes.append(f"No expert owns the rows from {owned} on, so they were not compared.")
    if case.seeded:
        notes.append(f"The case has no data for {listing(case.seeded)}, so the golden is that of seeded data.")
    return tuple(notes)


def compare(
    case: Case,
    dumps: Dumps | None = None,
    *,
    verdict: str = "bits",
    third: Dumps | None = None,
    rtol: float | None = None,
    ptol: float | None = None,
    atol: float | None = None,
    level: str = "L1",
    worst: int = 5,
    causes: bool = True,
) -> Comparison:
    """Run a case, measure how its dumps differ from the result, and search for the cause.

    A dump is a file, an array or a CaseTensor. Give one, a list in the order of the outputs, a mapping by output name
    or a folder; None takes those that came with the case. `third` is the same outputs from other hardware, for
    cross_check at `level`. `rtol`, `ptol` and `atol` overrule the case's own and the vendor's defaults.
    """
    rule, asked = check_settings(verdict, rtol=rtol, ptol=ptol, atol=atol, level=level, worst=worst)
    case.check()
    named, named_third = name_dumps(case, dumps), {} if third is None else name_dumps(case, third)
    if third is not None and named_third.keys() != named.keys():
        raise CaseError(f"the third result must have the dump's outputs, {listing(named)}, got {listing(named_third)}")
    whole = logical_outputs(case, _read(case, named))
    _check_rule(rule, whole, third is not None)
    others = logical_outputs(case, _read(case, named_third))
    results = {name: tensor for name, tensor in case.run().items() if name in named}
    owned = owned_rows(case)
    golden, dump, others = (
        [output if owned is None else output[:owned] for output in outputs]
        for outputs in (logical_outputs(case, results), whole, others)
    )
    differences = {}
    with _kernels.ieee_mode(), np.errstate(all="ignore"):
        for i, output in enumerate(golden):
            own = case.tolerances.get(output.name, Tolerance())._asdict()
            tolerances = replace(asked, **{name: value for name, value in own.items() if getattr(asked, name) is None})
            differences[output.name] = measure(
                output,
                dump[i],
                shape=whole[i].codes.shape,
                third=others[i] if others else None,
                tolerances=tolerances,
                worst=worst,
            )
        searching = causes and any(difference.mismatches for difference in differences.values())
        found = find_causes(case, golden, dump) if searching else Search((), (), None)
    files = (*files_of(named), *files_of(named_third))
    return Comparison(case, rule, differences, *found, _notes(case, named, owned), files)
