"""The operators: each checks a call and makes a plan, which can then be run."""
