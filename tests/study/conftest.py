from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") and find_spec("transformers") else ["test_*.py"]


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """These models are tiny, and a second thread would only spin."""
    from quantemu.study import work

    before = work.get_threads()
    work.set_threads(1, 1)
    yield
    work.set_threads(*before)


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    from support.study import save_model, tiny_gpt2

    return save_model(tiny_gpt2(), tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    from support.study import TEXT

    path = tmp_path_factory.mktemp("text") / "fox.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.fixture(scope="session")
def report(gpt2_folder, text_file):
    from quantemu.study import run_study

    return run_study(
        gpt2_folder, text_file, ["w8a8", "mxfp4"], soc="Ascend950", window=32, sqnr=True, threads=1, progress=False
    )
