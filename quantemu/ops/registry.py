"""Every operator, by its aclnn name. A module of `ops` declares its own in a tuple called OPERATORS."""

from importlib import import_module
from pkgutil import walk_packages

from quantemu import ops
from quantemu.ops.operator import Operator

_MODULES = [module.name for module in walk_packages(ops.__path__, f"{ops.__name__}.") if module.name != __name__]
OPERATORS: dict[str, Operator] = {
    operator.name: operator for name in _MODULES for operator in getattr(import_module(name), "OPERATORS", ())
}
