"""Status codes, and the exception and warning that report them."""

from enum import IntEnum


class Status(IntEnum):
    """aclnnStatus."""

    ACLNN_SUCCESS = 0
    ACLNN_ERR_PARAM_NULLPTR = 161001
    ACLNN_ERR_PARAM_INVALID = 161002
    ACLNN_ERR_RUNTIME_ERROR = 361001
    ACLNN_ERR_INNER = 561000
    ACLNN_ERR_INNER_INFERSHAPE_ERROR = 561001
    ACLNN_ERR_INNER_TILING_ERROR = 561002
    ACLNN_ERR_INNER_FIND_KERNEL_ERROR = 561003
    ACLNN_ERR_INNER_CREATE_EXECUTOR = 561101
    ACLNN_ERR_INNER_NULLPTR = 561103


class AclnnError(ValueError):
    """A call that the chip would refuse. `status` is the code that aclnn returns for it."""

    def __init__(self, message: str, status: Status = Status.ACLNN_ERR_PARAM_INVALID) -> None:
        super().__init__(message, status)
        self.message = message
        self.status = status

    def __str__(self) -> str:
        return f"{self.message} ({self.status.name}, {self.status.value})"


class QuantemuWarning(UserWarning):
    """A call that runs here but would be refused, or would surprise its author, on the chip."""
