"""Comparing a case's dumped outputs with its golden ones."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantemu.cases import Case, Tolerance
from quantemu.cases.attributes import is_int
from quantemu.diagnosis.causes import Cause, find_causes
from quantemu.diagnosis.differences import ULP_BINS, Difference, measure
from quantemu.diagnosis.dumps import Dumps, file_of, name_dumps, read_dumps
from quantemu.diagnosis.outputs import CodedArray
from quantemu.diagnosis.pipeline import Pipeline
from quantemu.diagnosis.records import case_record, plain
from quantemu.diagnosis.verdicts import RULES, TTK_VERSION, Tolerances, rule_name
from quantemu.formats import FP32
from quantemu.io import StrPath
from quantemu.io.atomic import write_files
from quantemu.io.dtypes import dtype_name
from quantemu.io.errors import InputError, listing, unknown
from quantemu.ops.plan import exact_arithmetic

_SCALE_ULPS = 16  # more than an exp and three divides, each 1 ULP off, add up to
_FILLS = (0x77, 0x88)  # bytes for an output before it is written, which differ in both nibbles


@dataclass(frozen=True)
class Comparison:
    case: Case = field(repr=False)
    verdict: str  # the rule that `match` goes by
    outputs: dict[str, Difference]
    missing: tuple[str, ...]  # outputs that the call writes, but that have no dump and were not to be ignored
    causes: tuple[Cause, ...]  # those that give the whole dump or, failing that, a part of it
    tried: tuple[str, ...]  # the names of the causes that could apply to this call
    split_k: str | None  # if split-K could apply, and no cause gives the whole dump: how well it would fit
    notes: tuple[str, ...]
    files: tuple[Path, ...] = field(repr=False)  # of the dumps

    @property
    def mismatches(self) -> int:
        return sum(output.mismatches for output in self.outputs.values())

    @property
    def exact(self) -> bool:
        return not self.mismatches and not self.missing

    @property
    def match(self) -> bool:
        return self.dumps_pass and not self.missing

    @property
    def dumps_pass(self) -> bool:
        return all(_passes(output, self.verdict) for output in self.outputs.values())

    @property
    def explained(self) -> bool:
        return any(cause.complete for cause in self.causes)

    def to_dict(self) -> dict[str, Any]:
        names = ("exact", "verdict", "match", "outputs", "missing", "explained", "causes", "tried", "split_k", "notes")
        record = case_record(self.case) | {name: getattr(self, name) for name in names}
        return dict(plain(record | {"outputs": {name: _output_record(each) for name, each in self.outputs.items()}}))

    def save_map(self, path: StrPath, *, force: bool = False) -> None:
        """Draw where the outputs differ, as a PNG. An earlier map is replaced, and another file only with `force`."""
        check_map(Path(path), force)
        from quantemu.diagnosis.mismatch_map import png

        write_files({Path(path): png(list(self.outputs.values()))}, replace=True, keep=(*self.case.files, *self.files))


def _passes(output: Difference, rule: str) -> bool:
    """Outside the rule's dtypes, bits must be equal, but for the last ones of a scale, which no chip promises."""
    if rule in output.verdicts:
        return output.verdicts[rule].outcome != "fail"
    allowed = _SCALE_ULPS if output.dtype is FP32 else -1
    return not any(count and ULP_BINS[label] > allowed for label, count in output.histogram.items())


def check_map(path: Path, force: bool) -> None:
    """Raise unless a map can be drawn, and may be written to `path`."""
    if path.suffix.lower() != ".png":
        raise InputError(f"the map's file must end in .png, got {str(path)!r}")
    try:
        from quantemu.diagnosis.mismatch_map import is_map
    except ModuleNotFoundError as error:
        raise InputError(f"drawing a map needs {error.name}: in quantemu's clone, pip install '.[plot]'") from None
    if os.path.lexists(path) and not (force or is_map(path)):
        raise InputError(f"{path} already exists; write somewhere else, or replace it with --force")


def check_settings(
    verdict: str, *, rtol: float | None, ptol: float | None, atol: float | None, level: str, worst: int
) -> tuple[str, Tolerances]:
    """Return the rule's proper name and the tolerances, if these settings of `compare` are valid."""
    if not is_int(worst) or worst < 0:
        raise InputError(f"worst must be an integer from 0, got {worst!r}")
    return rule_name(verdict), Tolerances(rtol, ptol, atol, level)


def _output_record(output: Difference) -> dict[str, Any]:
    names = ("shape", "compared", "mismatches", "other_nans", "histogram", "spans", "worst", "verdicts")
    return {"dtype": dtype_name(output.dtype), **{name: getattr(output, name) for name in names}}


def _check_rule(rule: str, outputs: Sequence[CodedArray], has_third: bool) -> None:
    if rule == "cross_check" and not has_third:
        raise InputError("the verdict cross_check needs a third result, from other hardware; pass --third")
    if not any(output.dtype in RULES[rule].dtypes for output in outputs):
        covered, seen = listing(map(dtype_name, RULES[rule].dtypes)), listing(dtype_name(o.dtype) for o in outputs)
        raise InputError(f"the verdict {rule} is for outputs of {covered}, got {seen}")


def _golden(pipeline: Pipeline) -> tuple[dict[str, CodedArray], dict[str, int]]:
    """Run the case. Return its outputs, and how many leading elements of each the call writes.

    The others, such as the rows that no expert owns, are those that change with what the outputs held before.
    """
    golden = {output.name: output for output in pipeline.read(pipeline.case.run(_FILLS[0]))}
    written = {name: output.codes.size for name, output in golden.items()}
    last_bytes = (set(output.flat().codes[-1:].tobytes()) for output in golden.values())
    if any(last in ({_FILLS[0]}, {_FILLS[0] % 16}) for last in last_bytes):
        for again in pipeline.read(pipeline.case.run(_FILLS[1])):
            if (kept := again.codes != golden[again.name].codes).any():
                written[again.name] = int(kept.argmax())
    return golden, written


def _notes(case: Case, rule: str, dumps: Sequence[CodedArray], written: Mapping[str, int]) -> Iterator[str]:
    for dump in dumps:
        if dump.unrounded is not None:
            yield (
                f"The golden file of {dump.name} holds {dump.unrounded.dtype}. Its bits are counted after rounding to "
                f"{dtype_name(dump.dtype)}, and the tolerances take it, unrounded, as the reference."
            )
    first = dumps[0].codes
    if 0 < (size := written[dumps[0].name]) < first.size:
        rows = size // (first.shape[-1] if dumps[0].name == next(iter(case.outputs)) else 1)
        yield f"No expert owns the rows from {rows} on, so they were not compared."
    if unwritten := [dump.name for dump in dumps if dump.codes.size and not written[dump.name]]:
        yield f"This call writes nothing to {listing(unwritten)}, so nothing was compared there."
    if case.seeded:
        yield f"The case has no data for {listing(case.seeded)}, so the golden is that of seeded data."
    if rule == "ttk":
        yield (
            f"ttk follows {TTK_VERSION}. Older versions judge floats by stat_rel_err and FP8 by requant; "
            "for those, name that rule."
        )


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
    ignore: Collection[str] = (),
) -> Comparison:
    """Run a case, measure how its dumps differ from the result, and search for the cause.

    A dump is a file, an array or a CaseTensor. Give one, a list in the order of the outputs, a mapping by output name
    or a folder; None takes those that came with the case. A match needs a dump of each output that isn't in `ignore`.
    `third` is the same outputs from other hardware, for cross_check at `level`. `rtol`, `ptol` and `atol` overrule
    the case's own and the vendor's defaults.
    """
    rule, asked = check_settings(verdict, rtol=rtol, ptol=ptol, atol=atol, level=level, worst=worst)
    ignore = [ignore] if isinstance(ignore, str) else ignore
    for name in set(ignore) - case.outputs.keys():
        raise unknown("output", name, case.outputs)
    case.check()
    given = (name_dumps(case, dumps), {} if third is None else name_dumps(case, third))
    named, named_third = ({name: dump for name, dump in each.items() if name not in ignore} for each in given)
    if not named:
        raise InputError(f"there is no dump to compare, once {listing(ignore)} is ignored")
    if third is not None and named_third.keys() != named.keys():
        raise InputError(f"the third result must have the dump's outputs, {listing(named)}, got {listing(named_third)}")
    with exact_arithmetic():
        pipeline = Pipeline.of(case)
        read, others = read_dumps(pipeline, named), read_dumps(pipeline, named_third)
        _check_rule(rule, read, third is not None)
        golden, written = _golden(pipeline)
        differences = {}
        for at, dump in enumerate(read):
            own = case.tolerances.get(dump.name, Tolerance())._asdict()
            differences[dump.name] = measure(
                golden[dump.name],
                dump,
                compared=written[dump.name],
                third=others[at] if others else None,
                tolerances=replace(asked, **{key: value for key, value in own.items() if getattr(asked, key) is None}),
                worst=worst,
            )
        found: tuple[tuple[Cause, ...], tuple[str, ...], str | None] = (), (), None
        if causes and any(difference.mismatches for difference in differences.values()):
            sizes = {name: written[name] for name in differences}
            found = find_causes(pipeline, [golden[name] for name in sizes], read, sizes)
    missing = tuple(name for name in case.outputs if name not in (*named, *ignore) and written.get(name, 1))
    notes = [f"{name} has no dump, and was not compared." for name in missing]
    notes += [*(f"{name} was not compared, as asked." for name in ignore), *_notes(case, rule, read, written)]
    files = filter(None, map(file_of, (*given[0].values(), *given[1].values())))
    return Comparison(case, rule, differences, missing, *found, tuple(notes), tuple(files))
