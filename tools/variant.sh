# Shared by the scripts that test a special build. Each works on its own copy of the tree, which it keeps, so that the
# next run compiles nothing unless the kernels have changed.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=${QUANTEMU_SCRATCH:-$root/build/variants}
if [[ -z ${PYTHON:-} && -x $root/.venv/bin/python ]]; then
    PYTHON=$root/.venv/bin/python
fi
python=${PYTHON:-python3}
# Spinning workers make these runs several times as long on a busy machine.
export OMP_WAIT_POLICY=passive

fail() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

skip() {
    echo "$(basename "$0"): skipped: $*"
    exit 0
}

# Write the compiler $1: GCC with -Og after setup.py's -O3, which compiles far sooner. It rejects the option in REFUSE.
write_quick_compiler() {
    cat >"$1" <<'END'
#!/bin/sh
case " $* " in *" ${REFUSE:-nothing} "*) echo "unsupported option '$REFUSE'" >&2 && exit 1 ;; esac
exec gcc "$@" -Og
END
    chmod +x "$1"
}

# Refresh the copy named $1, go there, and build its kernels with the other arguments as environment variables.
build_copy() {
    mkdir -p "$scratch/$1"
    cd "$scratch/$1"
    shift
    rm -rf quantemu quantemu_pytest tests
    tar -C "$root" -c --exclude='*.so' --exclude=__pycache__ \
        quantemu quantemu_pytest tests setup.py pyproject.toml README.md | tar -x
    export PYTHONPATH=$PWD:$PWD/tests PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

    local inputs
    inputs="$* $(find setup.py quantemu/_kernels -type f -exec cksum {} + | sort | cksum)"
    if [[ $(cat build/inputs 2>/dev/null) != "$inputs" ]]; then
        rm -rf build
        mkdir build
        # Cython's output is the same for every build, and is made again if it is stale.
        [[ ! -d $root/build/cython ]] || cp -a "$root/build/cython" build/
    fi
    env "$@" "$python" setup.py build_ext --inplace >build/log 2>&1 || {
        tail -n 60 build/log >&2
        fail "the build failed; see $PWD/build/log"
    }
    echo "$inputs" >build/inputs
}

pytest_in_copy=(-m pytest -q -p support.variant_plugin)
