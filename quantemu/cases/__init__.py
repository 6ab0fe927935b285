"""Cases: one call of an operator as files, to run, to compare with a dump and to pass on."""

from quantemu.cases.case import Case, Tolerance
from quantemu.cases.case_file import case_files, save_case
from quantemu.cases.case_spec import LazyCase
from quantemu.cases.generate import MODES, describe_installation, new_case
from quantemu.cases.loading import file_dtype, find_cases, load_case, read_dump, read_tensor
from quantemu.cases.records import read_record
from quantemu.cases.results import save_results
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.writing import write_tensor
from quantemu.io.errors import InputError

CaseError = InputError

__all__ = [
    "MODES",
    "Case",
    "CaseError",
    "CaseTensor",
    "LazyCase",
    "Tolerance",
    "case_files",
    "describe_installation",
    "file_dtype",
    "find_cases",
    "load_case",
    "new_case",
    "read_dump",
    "read_record",
    "read_tensor",
    "save_case",
    "save_results",
    "write_tensor",
]
