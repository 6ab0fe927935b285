"""A stand-in for the CANN toolkit: C headers, and a library that embeds Python and forwards each call to `aclnn`."""
