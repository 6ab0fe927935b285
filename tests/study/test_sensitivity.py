import pytest
import yaml
from support.study import save_model, tiny

from quantemu.study import StudyError, load_report, markdown, run_study, save_report

BLOCK = "model.layers.0"


@pytest.fixture(scope="module")
def ranked(tmp_path_factory, text_file):
    """The second block's layers have the worst SQNR, from outliers, but their output is too small to matter."""
    model, folder = tiny("llama", num_hidden_layers=2), tmp_path_factory.mktemp("ranked")
    quiet = model.model.layers[1]
    quiet.post_attention_layernorm.weight[0] = 100
    for layer in (quiet.mlp.gate_proj, quiet.mlp.up_proj):
        layer.weight[:, 0] = 0
    quiet.mlp.down_proj.weight.mul_(1e-3)
    arguments = {
        "model": save_model(model, folder),
        "text": text_file,
        "schemes": "w4a4",
        "soc": "A2",
        "progress": False,
    }
    arguments |= {"window": 16, "max_tokens": 64}
    return run_study(**arguments, sensitivity=True, sqnr=True, keep=0.3, out=folder / "out"), arguments, folder / "out"


def test_groups_are_ranked_by_their_own_kl_and_not_by_sqnr(ranked):
    (row,), arguments = ranked[0].rows, ranked[1]
    groups, lowest = row.sensitivity.groups, min(row.layers, key=lambda layer: layer.sqnr_db)
    assert sorted(len(group.layers) for group in groups) == [1, 1, 1, 1, 2, 2, 3, 3]
    assert sum(group.share for group in groups) == pytest.approx(1)
    assert [group.kl.value for group in groups] == sorted((group.kl.value for group in groups), reverse=True)
    assert lowest.name in groups[-1].layers + groups[-2].layers
    assert run_study(**arguments, include=groups[0].layers).rows[0].kl == groups[0].kl


def test_the_exclude_list_gives_the_kl_that_the_curve_shows(ranked):
    report, arguments, out = ranked
    found, (*names, head) = report.rows[0].sensitivity, yaml.safe_load((out / "exclude.yaml").read_text())["exclude"]
    point = next(point for point in found.curve if point.groups == found.chosen)
    (row,) = run_study(**arguments, skip=names).rows
    assert (head, row.deployable, row.kl) == ("lm_head", True, point.kl)
    assert 1 - row.emulated_share == pytest.approx(point.share)
    assert point.share <= 0.3 < point.share + found.groups[found.chosen].share
    assert point.kl.value < found.curve[0].kl.value == report.rows[0].kl.value
    assert load_report(out) == report
    assert found.groups[0].name in markdown(report)
    assert "What to keep in float" in (out / "study.html").read_text("utf-8")


def test_an_exclude_list_neither_outlives_its_report_nor_replaces_the_users(ranked, tmp_path):
    report = ranked[0]
    unranked = report.model_copy(update={"rows": [report.rows[0].model_copy(update={"sensitivity": None})]})
    save_report(report, tmp_path)
    save_report(unranked, tmp_path)
    assert not (tmp_path / "exclude.yaml").exists()
    (tmp_path / "exclude.yaml").write_text("mine")
    with pytest.raises(StudyError, match=r"exclude\.yaml exists"):
        save_report(report, tmp_path)


def test_a_group_that_is_split_cannot_be_deployed(ranked):
    (row,) = run_study(**ranked[1], skip=f"{BLOCK}.self_attn.k_proj").rows
    assert not row.deployable
    assert f"one type for all of {BLOCK}.self_attn.{{q_proj,k_proj,v_proj}}" in row.notes[0]
