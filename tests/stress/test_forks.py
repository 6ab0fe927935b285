"""Living in someone else's process: forks, and PyTorch with its own OpenMP."""

import ast
import importlib.util

import pytest
from support.child_python import child_output

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

USE_QUANTEMU = "from support.public_calls import digests; digests()"
USE_TORCH = "import torch; torch.ones(2**22).exp().sum(); torch.ones(512, 512) @ torch.ones(512, 512)"


@pytest.mark.parametrize(
    "before",
    [
        pytest.param(USE_QUANTEMU, id="a kernel"),
        pytest.param(f"import quantemu; {USE_TORCH}", id="torch", marks=[needs_torch, pytest.mark.slow]),
        pytest.param(USE_TORCH, id="torch, with quantemu not yet imported", marks=[needs_torch, pytest.mark.slow]),
    ],
)
def test_a_fork_child_and_its_child_work_after(usual_digests, before):
    code = f"""
        import os, signal
        {before}
        for generation in range(2):
            if child := os.fork():
                sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            signal.alarm(100)
            import quantemu
            from support.public_calls import digests
            quantemu.set_num_threads(2)
            print(digests(), flush=True)
    """
    lines = child_output(code, OMP_NUM_THREADS="2").splitlines()
    assert [ast.literal_eval(line) for line in lines] == [usual_digests] * 2


def test_a_fork_while_another_thread_is_in_a_kernel(usual_digests):
    code = """
        import multiprocessing, threading
        from support.public_calls import digests
        digests()
        stop = threading.Event()

        def keep_busy():
            while not stop.is_set():
                digests()

        threading.Thread(target=keep_busy, daemon=True).start()
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print([job.get(100) for job in [pool.apply_async(digests) for _ in range(3)]])
        stop.set()
    """
    assert ast.literal_eval(child_output(code, OMP_NUM_THREADS="2")) == [usual_digests] * 3


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("first", [USE_TORCH, USE_QUANTEMU], ids=["torch first", "quantemu first"])
def test_torch_and_its_data_loader_change_nothing(usual_digests, first):
    code = f"""
        {first}
        {USE_TORCH}
        {USE_QUANTEMU}
        import quantemu
        torch.set_num_threads(1)
        quantemu.set_num_threads(2)
        torch.set_flush_denormal(True)
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: digests(), timeout=100)
        print([digests(), *loader, torch.get_num_threads()])
    """
    assert ast.literal_eval(child_output(code)) == [usual_digests, usual_digests, 1]
