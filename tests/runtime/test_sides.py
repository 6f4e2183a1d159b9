from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reducer.errors import UsageError
from reducer.runtime import side_settings, sides
from reducer.runtime.sides import Side

PROFILE = "trt_profile_min_shapes=a:1x3,b:1x4"


def test_the_whole_grammar():
    side = sides.parse(
        " CUDAExecutionProvider, OPT=Basic ,env.A=b=c,config.session.x=1,disable=A,disable=B,ops=lib.so,use_tf32=0,"
    )
    assert side == Side(
        "cuda", "basic", "", "", {"A": "b=c"}, {"session.x": "1"}, {"use_tf32": "0"}, ("A", "B"), ("lib.so",)
    )


def test_tensorrt_gets_its_own_spelling_of_booleans_and_whole_profiles():
    side = sides.parse(f"trt,trt_fp16_enable=1,{PROFILE},trt_dump_subgraphs=false")
    assert side.options == {
        "trt_fp16_enable": "True",
        "trt_profile_min_shapes": "a:1x3,b:1x4",
        "trt_dump_subgraphs": "False",
    }


@given(st.sampled_from(["", "cpu,", "cuda,", "trt,env.", "cuda,ort="]), st.text() | st.text("abopt=,. 1"))
def test_any_text_is_a_side_that_prints_as_itself_or_is_refused(start, text):
    try:
        side = sides.parse(start + text)
    except UsageError:
        return
    assert sides.parse(str(side)).provider == side.provider


@pytest.mark.parametrize(
    ("given", "for_candidates"),
    [
        (
            f"trt,trt_fp16_enable=1,trt_engine_cache_enable=1,trt_engine_cache_path=c,{PROFILE}",
            "tensorrt,trt_fp16_enable=True",
        ),
        ("trt,trt_engine_cache_enable=1,trt_min_subgraph_size=5", "tensorrt,device_id=0"),
        ("coreml,ModelCacheDirectory=c,ModelFormat=MLProgram", "coreml,ModelFormat=MLProgram"),
        (
            "trt,env.ORT_TENSORRT_ENGINE_CACHE_ENABLE=1,env.ORT_TENSORRT_FP16_ENABLE=1",
            "tensorrt,env.ORT_TENSORRT_FP16_ENABLE=1,env.ORT_TENSORRT_ENGINE_CACHE_ENABLE=",
        ),
    ],
)
def test_candidates_get_no_engine_cache_and_no_profile(given, for_candidates):
    assert str(side_settings.for_any_model(sides.parse(given))) == for_candidates


def test_the_timing_cache_never_switches_the_users_variables_off(tmp_path):
    private = side_settings.PrivateCaches(tmp_path)
    assert not private.applied(Side("tensorrt")).options
    assert Path(private.applied(sides.parse("trt,device_id=0")).options["trt_timing_cache_path"]).parent == tmp_path


@pytest.mark.parametrize(
    ("side", "lowered"),
    [
        ("cuda,env.ORT_TENSORRT_FP16_ENABLE=1", ""),
        ("trt,trt_engine_cache_path=/models/fp16/cache", ""),
        ("trt,env.ORT_TENSORRT_FP16_ENABLE=1,device_id=0", ""),
        ("trt,env.ORT_TENSORRT_FP16_ENABLE=1", "float16"),
        ("trt,trt_fp16_enable=1,trt_bf16_enable=1", "bfloat16"),
        ("trt,trt_fp16_enable=1,trt_int8_enable=1", "int8"),
        ("openvino,precision=FP16", "float16"),
        ("coreml", "float16"),
        ("coreml,MLComputeUnits=CPUOnly", ""),
    ],
)
def test_the_type_that_a_side_computes_in(side, lowered):
    assert side_settings.lowered_type(sides.parse(side), dict) == lowered
    assert side_settings.lowered_type(side_settings.in_float32(sides.parse(side)), dict) == ""
