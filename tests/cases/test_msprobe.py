"""msprobe's dumps, made here of calls to the stand-in."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
from support.child_python import child_output
from support.dumped_calls import calls
from support.stand_in import A2, A5, NZ, bytes_of, gaussian, integers, nibbles, npu, scales, torch
from support.vendor_files import write_msprobe_dump

import quantemu
from quantemu.cases import CaseError, find_cases, load_case, read_dump
from quantemu.cases.attributes import member_names
from quantemu.cases.torch_calls import leaves, parameters_of
from quantemu.diagnosis import compare
from quantemu.torch.library import FUNCTIONS
from quantemu.torch.nz_tags import nz_tag

safetensors = pytest.importorskip("safetensors.torch")

M, K, N = 5, 128, 48
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
MX = {"scale_dtype": 293, "pertoken_scale_dtype": 293, "output_dtype": BF16, "group_sizes": [1, 1, 32]}


def stored(weight, nz):
    return npu.npu_format_cast(weight.t().contiguous(), NZ if nz else 2)


def exponents(rng, *shape):
    return (integers(rng, shape, limit=3).int() + 127).to(torch.uint8)


def tokens(rng):
    return {"pertoken_scale": scales(rng, M), "output_dtype": BF16}


# Each returns the weight as a checkpoint has it, and the call.
def dynamic(rng, nz, k=K):
    weight = integers(rng, (N, k))
    bias = gaussian(rng, N, BF16)
    return weight, (integers(rng, (M, k)), stored(weight, nz), scales(rng, N, BF16)), tokens(rng) | {"bias": bias}


def bare_words(rng, nz):
    weight, words = integers(rng, (N, K)), scales(rng, N).view(torch.int32).long()
    keywords = {"bias": integers(rng, N, torch.int32), "offset": None, "output_dtype": torch.float16}
    return weight, (integers(rng, (2, M, K)), stored(weight, nz), words), keywords


def requantized(rng, nz):
    weight = integers(rng, (N, K))
    return weight, (integers(rng, (M, K)), stored(weight, nz), scales(rng, N) / 8), {"offset": torch.full((N,), 3.0)}


def transposed_view(rng, nz):
    weight = integers(rng, (N, K))
    return (
        weight,
        (integers(rng, (M, K)), npu.npu_format_cast(weight, NZ if nz else 2).t(), scales(rng, N)),
        tokens(rng),
    )


def w4a4(rng, nz):
    weight = integers(rng, (N, K), limit=8)
    return weight, (nibbles(integers(rng, (M, K), limit=8)), nibbles(weight).t(), scales(rng, N)), tokens(rng)


def w4a8(rng, nz):
    weight = integers(rng, (N, K), limit=8)
    packed = npu.npu_convert_weight_to_int4pack(stored(weight.int(), nz))
    arguments = integers(rng, (M, K)), packed, npu.npu_trans_quant_param(scales(rng, N))
    return nibbles(weight.t(), torch.int8).t(), arguments, tokens(rng) | {"offset": gaussian(rng, N)}


def int8_blocks(rng, nz):
    weight = integers(rng, (256, 512))
    keywords = {"pertoken_scale": scales(rng, (M, 4)), "bias": gaussian(rng, 256), "group_sizes": [1, 128, 128]}
    return weight, (integers(rng, (M, 512)), weight.t(), scales(rng, (2, 4)).t()), tokens(rng) | keywords


def fp8(rng, nz):
    weight = gaussian(rng, (N, K), E4M3)
    return weight, (gaussian(rng, (M, K), E4M3), weight.t(), scales(rng, N)), tokens(rng)


def hifloat8(rng, nz):
    weight, x = integers(rng, (N, K), limit=32).abs().byte(), integers(rng, (M, K), limit=32).abs().byte()
    return weight, (x, stored(weight, nz), scales(rng, N)), tokens(rng) | {"x1_dtype": 290, "x2_dtype": 290}


def mxfp8(rng, nz):
    weight = gaussian(rng, (N, K), E4M3)
    arguments = gaussian(rng, (M, K), E4M3), stored(weight, nz), exponents(rng, K // 64, N, 2)
    return weight, arguments, MX | {"pertoken_scale": exponents(rng, M, K // 64, 2)}


def mxfp4(rng, nz):
    weight = integers(rng, (N, K // 2), torch.uint8)
    arguments = integers(rng, (M, K // 2), torch.uint8), weight.t(), exponents(rng, N, K // 64, 2).transpose(0, 1)
    return weight, arguments, MX | {"pertoken_scale": exponents(rng, M, K // 64, 2), "x1_dtype": 296, "x2_dtype": 296}


def mx_w4a8(rng, nz):
    weight = integers(rng, (N, K // 2), torch.uint8)
    x2 = npu.npu_format_cast(weight, NZ, customize_dtype=E4M3, input_dtype=296) if nz else weight
    arguments = gaussian(rng, (M, K), E4M3), x2.t(), exponents(rng, N, K // 64, 2).transpose(0, 1)
    keywords = {"pertoken_scale": exponents(rng, M, K // 64, 2), "x2_dtype": 296, "group_sizes": [0, 0, 32]}
    return weight, arguments, MX | keywords


INT8_LAYERS = [(layer, chip) for layer in (dynamic, bare_words, requantized, transposed_view) for chip in (A2, A5)]
NZ_LAYERS = [*INT8_LAYERS, (w4a8, A2), (mxfp8, A5), (mx_w4a8, A5)]
LAYERS = [
    *NZ_LAYERS,
    (w4a4, A2),
    (w4a4, A5),
    (int8_blocks, A2),
    (int8_blocks, A5),
    (fp8, A5),
    (hifloat8, A5),
    (mxfp4, A5),
]


def dump(folder, rng, layer=dynamic, chip=A2, nz=False, count=1, **sizes):
    """Dump some calls, with a checkpoint of the last one's weight beside them. Return its output."""
    with quantemu.soc(chip):
        layers = [layer(rng, nz, **sizes) for _ in range(count)]
        outputs = write_msprobe_dump(folder, [call for _, *call in layers])
    safetensors.save_file({"up.weight": layers[-1][0].contiguous()}, folder / "model.safetensors")
    return outputs[-1]


def assert_reproduces(case, output):
    assert (
        case.run()["out"].data.tobytes() == bytes_of(output).numpy().tobytes() == read_dump(case, "out").data.tobytes()
    )
    assert len(output.unique()) > N // 2


@pytest.mark.filterwarnings("error::quantemu.QuantemuWarning")
@pytest.mark.parametrize(("layer", "chip"), LAYERS)
def test_a_dumped_call_gives_its_output(layer, chip, rng, tmp_path):
    output = dump(tmp_path, rng, layer, chip)
    case = load_case(tmp_path, soc=chip)
    assert case.operator == "aclnnQuantMatmulV5"
    assert_reproduces(case, output)


@pytest.mark.parametrize(("layer", "chip"), NZ_LAYERS)
def test_an_nz_weight_comes_from_the_checkpoint(layer, chip, rng, tmp_path):
    output = dump(tmp_path, rng, layer, chip, nz=True)
    with pytest.raises(CaseError, match=r"lacks x2 .* --tensor x2=FILE"):
        load_case(tmp_path, soc=chip)
    case = load_case(tmp_path, soc=chip, tensors={"x2": f"{tmp_path}:up.weight"})
    assert case.operator == "aclnnQuantMatmulWeightNz"
    assert_reproduces(case, output)


def test_a_weight_whose_order_does_not_show_is_not_guessed_at(rng, tmp_path):
    output = dump(tmp_path, rng, nz=True, k=N)
    weight = safetensors.load_file(tmp_path / "model.safetensors")["up.weight"]
    torch.save(weight, tmp_path / "w.pt")
    weight.numpy().tofile(tmp_path / "w.bin")
    for file in (tmp_path / "w.pt", tmp_path / "w.bin"):
        with pytest.raises(CaseError, match="swap_axes=true"):
            load_case(tmp_path, soc=A2, tensors={"x2": file})
        assert_reproduces(load_case(tmp_path, soc=A2, tensors={"x2": f"{file},swap_axes=true"}), output)


def test_ways_to_name_a_call(rng, tmp_path):
    rank = tmp_path / "step0" / "rank0"
    output = dump(rank, rng, count=2)
    assert [found.name for found in find_cases(tmp_path)] == [f"NPU.npu_quant_matmul.{i}.forward" for i in (0, 1)]
    for path, select in [(rank / "dump.json", "1"), (rank / "dump_tensor_data", "*.1.*"), (tmp_path, "1")]:
        assert_reproduces(load_case(path, soc=A2, select=select), output)
    with pytest.raises(CaseError, match="pass --soc"):
        load_case(rank, select="1")
    dump(tmp_path / "step0" / "rank1", rng)
    with pytest.raises(CaseError, match=r"rank0.dump\.json, step0.rank1.dump\.json; name one"):
        find_cases(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: call.clear(), "x1 must be a tensor"),
        (lambda call: call.update(input_args=3), "input_args: must be a valid list"),
        (lambda call: call["input_args"][0].update(shape=[K, M]), r"gives int8 \[128, 5\], but the file holds"),
        (lambda call: call["input_args"][0].pop("data_name"), 'no file for x1; dump with task "tensor"'),
        (lambda call: call["input_kwargs"].update(bais=1), "did you mean 'bias'"),
        (lambda call: call["input_kwargs"].update(bias=1), "bias must be a tensor"),
        (lambda call: call["input_kwargs"].update(x1_dtype="half8"), "unknown dtype"),
        (lambda call: call["input_kwargs"].update(x1_dtype={}), "lost x1_dtype.* --attribute x1_dtype="),
        (lambda call: call["input_kwargs"].update(group_sizes=[1]), "group_sizes must be"),
        (lambda call: call["output"][0].update(shape=[N, M]), r"give bfloat16 \[5, 48\], but the dump's output is bf"),
    ],
)
def test_a_dump_that_does_not_add_up(change, message, rng, tmp_path):
    dump(tmp_path, rng)
    index = json.loads((tmp_path / "dump.json").read_text())
    change(index["data"]["NPU.npu_quant_matmul.0.forward"])
    (tmp_path / "dump.json").write_text(json.dumps(index))
    with pytest.raises(CaseError, match=message):
        load_case(tmp_path, soc=A2)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"data": {', "not valid JSON"), ("[]", "must be a table"), ('{"data": {"Torch.mm.0.forward": {}}}', "level L1")],
)
def test_other_json(text, message, tmp_path):
    (tmp_path / "dump.json").write_text(text)
    with pytest.raises(CaseError, match=message):
        find_cases(tmp_path)


CALLS = calls()


def assert_matches_its_dumps(case):
    outputs = case.run()
    assert next(iter(outputs)) in case.dumps
    assert len(np.unique(next(iter(outputs.values())).codes())) > 8
    for name in case.dumps:
        assert np.array_equal(outputs[name].data, read_dump(case, name).data)
    assert compare(case).exact


def test_the_calls_cover_the_stand_in():
    assert {function for function, *_ in CALLS} == FUNCTIONS.keys() - {"torch_npu.get_npu_format"}


@pytest.mark.parametrize(("function", "chip", "args", "kwargs"), CALLS, ids=[function for function, *_ in CALLS])
def test_a_dump_of_each_function(function, chip, args, kwargs, tmp_path):
    with quantemu.soc(chip):
        write_msprobe_dump(tmp_path, [(args, kwargs)], function)
    unsaved = {}
    for argument, value in zip(parameters_of(function), args, strict=False):
        members = [item for item in leaves(value) if isinstance(item, torch.Tensor) and nz_tag(item)]
        for name, tensor in zip(member_names(argument, len(members)), members, strict=True):
            torch.save(tensor.mT.clone(), tmp_path / f"{name}.pt")
            unsaved[name] = f"{tmp_path}/{name}.pt,swap_axes=true"
    assert_matches_its_dumps(load_case(tmp_path, soc=chip, tensors=unsaved))


def test_a_lost_dtype_is_taken_from_the_user(tmp_path):
    ones = torch.full((2, 32), 0x38, dtype=torch.int8)  # 1.0 in E4M3
    keywords = {"pertoken_scale": torch.ones(2), "output_dtype": BF16, "x1_dtype": E4M3, "x2_dtype": E4M3}
    with quantemu.soc(A5):
        write_msprobe_dump(tmp_path, [((ones, ones.t(), torch.ones(2)), keywords)])
    case = load_case(tmp_path, soc=A5, attributes={"x1_dtype": "e4m3", "x2_dtype": "torch.float8_e4m3fn"})
    assert case.run()["out"].array().astype(float).tolist() == [[32, 32], [32, 32]]


@pytest.mark.slow
@pytest.mark.skipif(find_spec("msprobe") is None, reason="needs mindstudio-probe, which tools/test-msprobe installs")
def test_a_dump_that_the_real_tool_makes(tmp_path):
    child_output(f"""
        import quantemu, quantemu.torch
        from support.dumped_calls import calls
        torch_npu, listed = quantemu.torch.install(), calls()
        from msprobe.pytorch import PrecisionDebugger
        debugger = PrecisionDebugger(task="tensor", dump_path={str(tmp_path)!r}, level="L1")
        debugger.start()
        for function, chip, args, kwargs in listed:
            if function.startswith("torch_npu."):
                with quantemu.soc(chip):
                    getattr(torch_npu, function.partition(".")[2])(*args, **kwargs)
        debugger.stop()
    """)
    chips = {function.partition(".")[2]: chip for function, chip, *_ in CALLS if function.startswith("torch_npu.")}
    dumped = {found.name.split(".")[1]: found.name for found in find_cases(tmp_path)}
    assert chips.keys() - dumped.keys() <= {"npu_grouped_matmul_swiglu_quant"}  # which msprobe doesn't hook
    for function, name in dumped.items():
        # On the CPU it saves an NZ weight too, as if it were ND.
        nz = (
            {"weight": f"{next(tmp_path.rglob(name + '.input.1.*'))},format=NZ,swap_axes=false"}
            if "grouped" in name
            else {}
        )
        assert_matches_its_dumps(load_case(tmp_path, soc=chips[function], select=name, tensors=nz))


def test_the_only_matmul_among_other_calls_needs_no_picking(rng, tmp_path):
    dump(tmp_path, rng)
    index = json.loads((tmp_path / "dump.json").read_text())
    name = "NPU.npu_quant_matmul.0.forward"
    index["data"] = {"NPU.npu_dynamic_quant.0.forward": {}, name: index["data"][name]}
    (tmp_path / "dump.json").write_text(json.dumps(index))
    assert len(find_cases(tmp_path)) == 2
    assert load_case(tmp_path, soc=A2).name == name


def test_a_listed_tensor_without_a_shape_is_not_dropped(rng, tmp_path):
    dump(tmp_path, rng)
    index = json.loads((tmp_path / "dump.json").read_text())
    del index["data"]["NPU.npu_quant_matmul.0.forward"]["input_kwargs"]["bias"]["shape"]
    (tmp_path / "dump.json").write_text(json.dumps(index))
    with pytest.raises(CaseError, match="bias: the key shape is missing"):
        load_case(tmp_path, soc=A2)


def test_a_file_of_another_dtype_than_is_listed(rng, tmp_path):
    dump(tmp_path, rng)
    file = tmp_path / "dump_tensor_data" / "NPU.npu_quant_matmul.0.forward.input.0.pt"
    torch.save(torch.load(file).view(E4M3).clone(), file)
    with pytest.raises(CaseError, match=r"gives int8 .*, but the file holds float8_e4m3fn"):
        load_case(tmp_path, soc=A2, select="0")
