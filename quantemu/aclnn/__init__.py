"""The two-phase aclnn API, with the C names. Out-parameters are returned, with the status last."""

# ruff: noqa: F403
from quantemu.aclnn.constants import *
from quantemu.aclnn.descriptors import *
from quantemu.aclnn.executors import *
from quantemu.aclnn.host_calls import *
from quantemu.aclnn.messages import *
from quantemu.aclnn.operators import *
