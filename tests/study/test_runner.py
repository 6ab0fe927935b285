import json
import math
import os
import pickle
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.study import ALPHABET, TEXT, VOCABULARY, save_model, save_tokenizer, tiny, tiny_gpt2, tiny_llama
from transformers import AutoTokenizer, BertConfig, BertLMHeadModel

import quantemu
from quantemu.study import SCHEMES, StudyError, files, load_report, run_study, runner, swap_layers, work
from quantemu.study.streaming import StreamedModel


def numbers(report):
    return [row.model_dump(exclude={"seconds"}) for row in report.rows]


@pytest.fixture
def study(gpt2_folder, text_file, monkeypatch):
    """Run a study of five windows, with a job for each."""
    monkeypatch.setattr(runner, "_TOKENS_PER_JOB", 1)
    monkeypatch.setitem(files._WRITERS, files.PAGE, lambda report: b"")  # its plots take longer than these studies
    defaults = {"model": gpt2_folder, "text": text_file, "schemes": "w8a8", "soc": "A2", "window": 32}
    return lambda **changes: run_study(**defaults | changes, progress=False)


@pytest.fixture
def jobs_run(monkeypatch):
    jobs, original = [], work.run_job
    monkeypatch.setattr(work, "run_job", lambda job: jobs.append(job) or original(job))
    return jobs


def test_figures_match_the_models_own_loss(report, gpt2_folder):
    model = tiny_gpt2()
    windows = torch.tensor(AutoTokenizer.from_pretrained(gpt2_folder)(TEXT)["input_ids"]).split(32)

    def perplexity():
        losses = [model(window[None], labels=window[None]).loss.item() * (len(window) - 1) for window in windows]
        return math.exp(sum(losses) / (len(TEXT) - len(windows)))

    assert report.tokens == len(TEXT)
    assert report.rows[0].float_perplexity == pytest.approx(perplexity(), rel=1e-5)
    with swap_layers(model, "mxfp4"):
        assert report.rows[1].perplexity == pytest.approx(perplexity(), rel=1e-5)
    assert [row.emulated_share for row in report.rows] == [1, 1]
    assert 0 < 10 * report.rows[0].kl.value < report.rows[1].kl.value


def test_by_default_the_schemes_that_can_be_deployed_run_and_others_are_marked(study, tmp_path):
    rows = study(schemes=None, soc=["A2", "950"], max_tokens=8).rows
    usual = ["w8a8", "w4a4", "fp8", "mxfp8", "w4a8-mx", "mxfp4"]
    assert [(row.scheme, row.soc) for row in rows] == [(name, soc) for name in usual for soc in SCHEMES[name].chips]
    assert all(row.emulated_share == 1 and row.deployable and row.layers[0].sqnr_db is None for row in rows)
    (row,) = study(schemes="w4a8", max_tokens=8).rows
    assert (row.method, row.deployable) == ("", False)
    assert row.notes == ["Not deployable: vllm-ascend has no such method.", "In 4 of 4 layers: padded with zeros."]
    llama = save_model(tiny_llama(), tmp_path)
    with pytest.raises(StudyError, match="GELU"):
        study(model=llama, schemes="mxfp8-fused", soc=None)


def test_an_interrupted_study_resumes(study, tmp_path, monkeypatch):
    expected, original, done = study(), work.run_job, []

    def interrupt_the_third(job):
        done.append(job)
        if len(done) == 3:
            raise KeyboardInterrupt
        return original(job)

    monkeypatch.setattr(work, "run_job", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        study(out=tmp_path)
    assert len(list(tmp_path.rglob("*.*"))) == 2
    assert numbers(study(out=tmp_path)) == numbers(expected) == numbers(load_report(tmp_path))
    assert len(done) == 2 + 1 + 3


def test_schemes_share_the_float_models_passes(study, monkeypatch):
    passes, decode = [], StreamedModel.decode
    monkeypatch.setattr(StreamedModel, "decode", lambda *arguments: passes.append(1) or decode(*arguments))
    study(schemes=["w8a8", "w4a4"])
    assert len(passes) == 1 + 3 * 5


def test_each_window_is_a_call_of_its_own(study, monkeypatch):
    """Ascend910B multiplies its scales in another order above 256 rows."""
    rows, multiply = [], quantemu.quant_matmul
    monkeypatch.setattr(
        quantemu, "quant_matmul", lambda x, *rest, **named: rows.append(len(x)) or multiply(x, *rest, **named)
    )
    monkeypatch.setattr(runner, "_TOKENS_PER_JOB", 2048)
    study(max_tokens=96)
    assert rows == [32] * 4 * 3


@pytest.mark.parametrize(
    ("stored", "given", "used"), [(torch.float16, None, "float16"), (torch.float16, "bfloat16", "bfloat16")]
)
def test_layers_follow_the_models_dtype(study, tmp_path, stored, given, used):
    assert study(model=save_model(tiny_gpt2().to(stored), tmp_path), dtype=given, max_tokens=4).dtype == used


def test_a_model_of_which_much_cannot_be_emulated_stops_the_study(study, tmp_path):
    folder = save_model(tiny("gpt_oss", num_local_experts=4, num_experts_per_tok=2), tmp_path)
    with pytest.raises(StudyError, match=r"7\d% of .* cannot be emulated: mlp\.experts\.gate_up_proj"):
        study(model=folder)
    assert study(model=folder, skip="experts", max_tokens=4).rows[0].emulated_share < 0.3


@pytest.mark.parametrize("name", ["jobs.py", "_kernels/gemm.so", "_kernels/micro/dot.h"])
def test_a_change_of_kernels_or_source_changes_the_jobs_keys(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    digests = {(tmp_path / name).write_bytes(content) and work.code_digest(tmp_path) for content in (b"a", b"b")}
    assert len(digests) == 2
    assert work.packages()["quantemu"].endswith(work.code_digest(Path(quantemu.__file__).parent))


def test_a_damaged_result_is_computed_again(study, tmp_path, jobs_run):
    expected = study(out=tmp_path)
    first, second, third, *_ = (tmp_path / "jobs").iterdir()
    first.write_bytes(first.read_bytes()[:50])
    shutil.copy(third, second)
    assert numbers(study(out=tmp_path)) == numbers(expected)
    assert len(jobs_run) == 5 + 2


@pytest.mark.slow
def test_nothing_stale_is_served(study, gpt2_folder, tmp_path, jobs_run, monkeypatch):
    folder, text = shutil.copytree(gpt2_folder, tmp_path / "model"), tmp_path / "text.txt"
    text.write_text("the fox")

    def computes(**changes):
        jobs_run.clear()
        for file in (tmp_path / "out").glob("*.*"):  # the jobs stay
            file.unlink()
        study(**{"model": folder, "text": text, "out": tmp_path / "out", "threads": 1} | changes)
        return bool(jobs_run)

    assert computes()
    assert not computes()
    assert not computes(model=gpt2_folder, soc="ascend910b3")
    for change in (
        {"schemes": "w4a4"},
        {"soc": "Ascend950"},
        {"options": {"scale_order": "sequential"}},
        {"dtype": "float16"},
        {"include": "mlp"},
        {"skip": "mlp"},
        {"head": True},
        {"sqnr": True},
        {"window": 4},
        {"max_tokens": 5},
        {"threads": 2},
    ):
        assert computes(**change), change
    with quantemu.soc(None, accumulator="fp32"):
        assert computes()
    text.write_text("the dog")
    assert computes()
    save_tokenizer(folder, ALPHABET[::-1])
    assert computes()
    stamp = (folder / "model.safetensors").stat()
    tiny_gpt2(seed=1).save_pretrained(folder)
    os.utime(folder / "model.safetensors", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert computes()
    edit_config(folder, layer_norm_epsilon=0.1)
    assert computes()
    newer = work.packages() | {"quantemu": "9.0"}
    monkeypatch.setattr(work, "packages", lambda: newer)
    assert computes()
    assert not computes()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_threads_give_the_same_numbers_and_leave_no_setting_behind(study):
    arguments = {"schemes": ["w8a8", "w4a8", "mxfp8-fused"], "soc": ["A2", "950"], "threads": 1}
    before = work.get_threads()
    with ThreadPoolExecutor(3) as pool:
        assert numbers(study(executor=pool, **arguments)) == numbers(study(**arguments))
    assert work.get_threads() == before


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_numbers(study):
    distributed = pytest.importorskip("distributed")
    arguments = {"schemes": ["w8a8", "mxfp8-fused"], "soc": ["A2", "950"], "options": {"mx_output_group": 64}}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, processes=True, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        remote = study(scheduler=cluster.scheduler_address, **arguments)
        with cluster.get_client() as client:
            assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) == 15
    assert numbers(remote) == numbers(study(**arguments))


def test_a_job_carries_all_it_needs_and_refuses_a_worker_that_differs(study, jobs_run):
    row = study(schemes="mxfp8-fused", soc=None, max_tokens=32, options={"mx_output_group": 64}).rows[0]
    job = pickle.loads(pickle.dumps(jobs_run[0]))
    with quantemu.soc("A2"):
        assert work.run_job(job).windows == row.windows
    assert study(schemes="mxfp8-fused", soc=None, max_tokens=32).rows[0].windows != row.windows
    with pytest.raises(StudyError, match="not the model that the study began with"):
        work.run_job(replace(job, model=job.model._replace(sha256="0")))
    with pytest.raises(StudyError, match="this worker has"):
        work.run_job(replace(job, packages={}))


def test_a_failure_cancels_the_jobs_that_wait(study, monkeypatch):
    class Stalled(ThreadPoolExecutor):
        def submit(self, function, job):
            futures.append(Future())
            if len(futures) == 1:
                futures[0].set_exception(MemoryError())
            return futures[-1]

    futures = []
    with pytest.raises(MemoryError):
        study(executor=Stalled())
    assert [future.cancelled() for future in futures] == [False, True, True, True, True]


def test_every_token_after_a_begin_token_is_predicted(study, tmp_path, jobs_run):
    row = study(model=save_model(tiny_llama(), tmp_path, begin=True)).rows[0]
    assert [job.windows[0][0] for job in jobs_run] == [1] * 5
    assert sum(window.tokens for window in row.windows) == len(TEXT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 1}, "window must be an integer of at least 2, got 1"),
        ({"window": 2000}, "at most the model's 1024 positions, got 2000"),
        ({"keep": 10}, "keep must be a share from 0 to 1, got 10"),
        ({"threads": 0}, "threads must be"),
        ({"soc": None}, "choose with soc"),
        ({"skip": "nothing"}, "matches no layer"),
        ({"text": "missing.txt"}, "missing.txt: No such file"),
        ({"model": "./missing"}, "is not a folder"),
        ({"executor": ThreadPoolExecutor(1), "scheduler": "unused"}, "not both"),
    ],
)
def test_bad_input_writes_nothing(study, tmp_path, change, message):
    with pytest.raises(StudyError, match=message):
        study(out=tmp_path / "out", **change)
    assert not list(tmp_path.iterdir())


def test_a_text_with_nothing_to_predict(study, tmp_path):
    (tmp_path / "short.txt").write_text("a")
    with pytest.raises(StudyError, match="nothing to predict"):
        study(text=tmp_path / "short.txt")


def test_models_whose_figures_would_mean_nothing(study, gpt2_folder, tmp_path):
    folder = shutil.copytree(gpt2_folder, tmp_path / "model")
    save_tokenizer(folder, "0123456789" + ALPHABET)
    with pytest.raises(StudyError, match=f"the model has only {VOCABULARY}"):
        study(model=folder)
    edit_config(folder, n_layer=2)
    with pytest.raises(StudyError, match="which would be random"):
        study(model=folder)
    edit_config(folder, quantization_config={"quant_method": "gptq"})
    with pytest.raises(StudyError, match="already quantized"):
        study(model=folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    encoder = BertLMHeadModel(BertConfig(vocab_size=VOCABULARY, initializer_range=0.5, **sizes))
    with pytest.raises(StudyError, match="not a causal language model"):
        study(model=save_model(encoder, tmp_path / "bert"))


def test_code_in_a_model_folder_never_runs(study, gpt2_folder, tmp_path):
    marker = tmp_path / "ran"

    class MakesTheMarker:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    custom = shutil.copytree(gpt2_folder, tmp_path / "custom")
    (custom / "own.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    edit_config(custom, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    pickled = shutil.copytree(gpt2_folder, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": MakesTheMarker()}, pickled / "pytorch_model.bin")
    for folder in (custom, pickled):
        with pytest.raises(StudyError, match="quantemu never runs"):
            study(model=folder)
    assert not marker.exists()
