"""What the manual of release 0.1.0 names is still there. `name(a,b)` also has those parameters."""

import importlib
import inspect
import re
from operator import attrgetter

import pytest
import typer.main

from quantemu.cases import MODES
from quantemu.cli import app

NAMES = {
    "quantemu": """
        AclnnError SocNotChosenError QuantemuWarning soc set_soc get_soc get_options set_num_threads get_num_threads
        set_isa get_isa available_isas NzWeight(data,shape,dtype,transposed,c0) NzWeight.T NzWeight.storage_shape
        to_nz(weight,transposed,dtype,c0) from_nz pack_int4(carrier) unpack_int4 pack_fp4(carrier) unpack_fp4
        trans_quant_param(scale,offset,round_mode)
        quant_matmul(x1,x2,x2_scale,out_dtype,x1_scale,x2_offset,y_scale,y_offset,bias,transpose_x1,transpose_x2)
        quant_matmul(group_size,x1_dtype,x2_dtype)
        grouped_matmul_activation_quant(x,weight,x_scale,weight_scale,group_list,group_list_type,out_dtype)
        grouped_matmul_activation_quant(x_dtype,weight_dtype,scale_alg,dst_type_max)
        dynamic_quant(x,dtype,smooth_scales,group_index,quant_mode,dst_type_max)
        dynamic_quant_asymmetric(x,dtype,smooth_scales,group_index,quant_mode,dst_type_max)
        dynamic_mx_quant(x,dtype,axis,block_size,scale_alg,round_mode,dst_type_max,max_low_bound)
        dynamic_block_quant(x,dtype,block,min_scale,dst_type_max)
        ascend_quant(x,scale,offset,dtype,axis,round_mode,sqrt_mode) quantize(x,scale,zero_point,dtype,axis)
        dynamic_dequant(y,scale,offset,quant_mode,dtype) mx_dequant(y,scale,axis,block_size,dtype)
        block_dequant(y,scale,block,dtype) ascend_dequant(y,scale,offset,axis,sqrt_mode,dtype)
        dequantize(y,scale,zero_point,axis,dtype)
    """,
    "quantemu.aclnn": """
        aclCreateTensor(viewDims,dataType,stride,offset,format,storageDims,tensorData) aclCreateTensorList
        aclCreateIntArray aclDestroyTensor aclDestroyTensorList aclDestroyIntArray aclGetRecentErrMsg
        aclSetAclOpExecutorRepeatable aclDestroyAclOpExecutor aclSetTensorAddr aclSetInputTensorAddr
        aclSetOutputTensorAddr aclnnQuantMatmulV3 aclnnQuantMatmulV4 aclnnQuantMatmulV5 aclnnQuantMatmulWeightNz
        aclnnGroupedMatmulActivationQuantWeightNz aclnnDynamicQuant aclnnDynamicQuantV2 aclnnDynamicQuantV3
        aclnnDynamicQuantV4 aclnnDynamicMxQuant aclnnDynamicMxQuantV2 aclnnDynamicMxQuantV3 aclnnDynamicBlockQuant
        aclnnDynamicBlockQuantV2 aclnnAscendQuantV3 aclnnQuantize aclnnTransQuantParamV2 aclnnTransQuantParamV3
        aclnnTransMatmulWeight aclnnNpuFormatCast aclnnConvertWeightToINT4Pack
        aclnnCalculateMatmulWeightSizeV2(tensorShape,dataType)
        aclnnNpuFormatCastCalculateSizeAndFormat(srcTensor,dstFormat,additionalDtype)
        ACLNN_SUCCESS ACLNN_ERR_PARAM_NULLPTR ACLNN_ERR_PARAM_INVALID ACLNN_ERR_RUNTIME_ERROR ACLNN_ERR_INNER
        ACLNN_ERR_INNER_FIND_KERNEL_ERROR ACLNN_ERR_INNER_NULLPTR ACL_FORMAT_ND ACL_FORMAT_FRACTAL_NZ ACL_INT8
    """,
    "quantemu.cases": """
        CaseError MODES load_case(path) find_cases(path,select,soc,options,tensors,data) new_case(mode,dtypes,options)
        save_case(case,folder,form) save_results(case,outputs,folder,form) read_record read_tensor(like)
        write_tensor(tensor) read_dump(case,name) describe_installation Case.run Case.check Case.with_inputs
        Case.with_attributes Case.with_options CaseTensor.array CaseTensor.codes CaseTensor.data CaseTensor.from_array
    """,
    "quantemu.diagnosis": """
        compare(case,dumps,verdict,third,rtol,ptol,atol,level,worst,causes) explain(case,at) Comparison.exact
        Comparison.match Comparison.explained Comparison(outputs,causes,tried,split_k,notes,verdict) Comparison.save_map
        Comparison.to_dict Difference.different Explanation(stages) Explanation.to_dict Findings(findings)
        Finding(question,status,fits) write_probes(folder,soc,only,force) check_probes(folder)
        play_probes(folder,answers,force)
    """,
    "quantemu.evidence": "",
    "quantemu.torch": """
        install(force) uninstall installed NpuError as_array as_tensor quant_matmul_call get_npu_format(input)
        npu_quant_matmul(x1,x2,scale,offset,pertoken_scale,bias,output_dtype,x1_dtype,x2_dtype,pertoken_scale_dtype)
        npu_quant_matmul(scale_dtype,group_sizes,y_scale) npu_trans_quant_param(scale,offset,round_mode)
        npu_convert_weight_to_int4pack(weight,inner_k_tiles) npu_format_cast(acl_format,customize_dtype,input_dtype)
        npu_dynamic_quant(input,smooth_scales,group_index,dst_type,quant_mode,dst_type_max) npu_dynamic_quant_asymmetric
        npu_dynamic_mx_quant(input,axis,round_mode,dst_type,block_size,scale_alg,dst_type_max,max_low_bound)
        npu_dynamic_block_quant(x,min_scale,round_mode,dst_type,row_block_size,col_block_size,dst_type_max)
        npu_quantize(self,scales,zero_points,dtype,axis,div_mode) grouped_matmul_activation_quant(x_scale,y_dtype)
        int4 hifloat8 float8_e5m2 float8_e4m3fn float8_e8m0fnu float4_e2m1fn_x2 float4_e1m2fn_x2
    """,
    "quantemu.study": """
        StudyError run_study(soc,options,include,skip,head,dtype,max_tokens,window,out,threads,executor)
        difference markdown worst_first Swap.undo Swap.refresh Swap.measure
        save_report(report,folder) load_report swap_layers(soc,options,dtype,include,skip,head)
    """,
}
OF_A_CASE = "--soc --option --case --tensor --data --json"
OPTIONS = {
    "new": "--soc --option --force --seed --as -m -k -n --nz --bias --dtype --attribute --operator",
    "run": f"{OF_A_CASE} --force --out --as",
    "compare": f"{OF_A_CASE} --force --worst --map --verdict --third --level --rtol --atol --ptol --no-causes",
    "explain": f"{OF_A_CASE} --at --brief",
    "probe": "--soc --force --json --only --check",
    "study": "--text --scheme --soc --option --include --skip --head --dtype --max-tokens --window --out --threads "
    "--scheduler --json --quiet",
    "info": "--soc --json",
}
OLD_MODES = """
    int8-static int8-requant int8-bf16 int8-int32 pertoken-bf16 pertoken-fp16 a4w4-static a4w4-group int8-block
    a8w4-channel a8w4-group fp8-static fp8-dynamic fp8-block mx mx-a8w4 fp8-fp4-group grouped-mxfp8 grouped-mxfp4
    dynamic-quant dynamic-quant-asymmetric dynamic-mx-quant dynamic-block-quant ascend-quant quantize
    trans-quant-param int4-pack format-cast
"""


@pytest.mark.parametrize("module", NAMES)
def test_names_and_parameters(module):
    if module in ("quantemu.torch", "quantemu.study"):
        pytest.importorskip("torch")
    for name, parameters in re.findall(r"([\w.]+)(?:\((.*?)\))?", NAMES[module] or "__name__"):
        value = attrgetter(name)(importlib.import_module(module))
        assert not parameters or set(parameters.split(",")) <= inspect.signature(value).parameters.keys(), name


@pytest.mark.parametrize("command", OPTIONS)
def test_command_options(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(OPTIONS[command].split()) <= {name for each in parameters for name in each.opts + each.secondary_opts}


def test_modes():
    assert set(OLD_MODES.split()) <= MODES.keys()
