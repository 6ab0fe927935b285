"""The MX groups that a correct chip may give, since its `exp` and divide are promised only to 1 ULP."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantemu.diagnosis.causes.candidate import LAST_BIT, Candidate
from quantemu.diagnosis.causes.model import Model, float_sums
from quantemu.diagnosis.nudges import NUDGES, nudged_gelu
from quantemu.diagnosis.outputs import Mask, Output, differing
from quantemu.jobs import Floats, MxQuantize, Quantize
from quantemu.reference.mx import quantize_blocks, scale_bytes
from quantemu.reference.trace import Indices

_GROUPS_AT_A_TIME = 2048


def _reachable(sums: Floats, dump: Output, store: MxQuantize, errors: Sequence[tuple[int, int]]) -> Mask:
    """Tell, for each group (a row here), whether some choice of an error for each element gives the dump's bytes."""
    assert dump.scales is not None
    values = np.stack([nudged_gelu(sums, *error) for error in errors])
    magnitudes = np.abs(values)
    sets_scale = scale_bytes(magnitudes, store.rule, store.dtype) == dump.scales
    # Beside a value that calls for the dump's scale, each choice is quantized as it would be in that group.
    anchor = np.where(sets_scale, magnitudes, 0).max(axis=(0, 2), keepdims=True)
    pairs = np.stack(np.broadcast_arrays(values, anchor), axis=-1)
    codes, scales = quantize_blocks(pairs, 2, store.rule, Quantize(store.dtype))
    fits = (codes[..., 0] == dump.codes) & (scales[..., 0] == dump.scales)
    return np.asarray(fits.any(axis=0).all(axis=-1) & (fits & sets_scale).any(axis=(0, 2)))


def gelu_last_bit(model: Model, dump: Output) -> Iterator[Candidate]:
    store = model.job.store
    if not isinstance(store, MxQuantize) or model.skips_bfloat16:
        return
    errors = [(exp, divide) for exp in NUDGES for divide in NUDGES]

    def predict(rows: Indices | None) -> list[Output]:
        """Return the model's result, with the dump's bytes in each group that can have them."""
        taken = np.arange(model.job.m) if rows is None else rows
        result, wanted = model.rows(rows).run()[0], dump[0, taken]
        assert result.scales is not None
        assert wanted.scales is not None
        bad = np.asarray(differing(result, wanted).reshape(len(taken), -1, store.group).any(axis=-1))
        bad_rows = np.flatnonzero(bad.any(axis=-1))
        if not bad_rows.size:
            return [result[None]]
        sums = float_sums(model.rows(taken[bad_rows]).job)[0]
        positions, groups = np.nonzero(bad[bad_rows])
        for begin in range(0, len(groups), _GROUPS_AT_A_TIME):
            part = slice(begin, begin + _GROUPS_AT_A_TIME)
            at, columns = positions[part, None], groups[part, None] * store.group + np.arange(store.group)
            fits = _reachable(sums[at, columns], wanted[bad_rows[at], columns], store, errors)
            if not fits.any():  # these bytes are rare, so this much else means that they are not the story
                break
            index = bad_rows[at][fits], columns[fits]
            result.codes[index], result.scales[index] = wanted.codes[index], wanted.scales[index]
        return [result[None]]

    detail = "GELU's exp or divide was off by one unit in the last place"
    yield Candidate((LAST_BIT,), detail, predict, possible_on_chip=True)
