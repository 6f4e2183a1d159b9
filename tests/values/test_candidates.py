import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import TensorProto, helper

from reducer.values import candidates, recipes
from tests.support import noise


def test_tensors_with_the_same_coarse_statistics_get_the_same_recipes():
    """So a synthetic value cannot depend on anything finer."""
    first, second = (noise(50, 40, seed=seed).clip(-3.5, 3) + 3000 for seed in (1, 2))
    first[first % 1 == 0.5] = second[second % 1 == 0.5] = 3000
    assert candidates.recipes_for(first, TensorProto.FLOAT, (), False) == candidates.recipes_for(
        second, TensorProto.FLOAT, (), False
    )


@pytest.mark.parametrize("value", [0.00731, 5217.3, -0.3])
def test_a_scalar_never_comes_back(value):
    array = np.float32(value).reshape(())
    drawn = [
        recipes.draw(r, TensorProto.FLOAT, (), "") for r in candidates.recipes_for(array, TensorProto.FLOAT, (), False)
    ]
    assert array not in drawn


TYPES = st.sampled_from(["float32", "float16", "float64", "int8", "uint8", "int32", "int64", "uint64", "bool"])


@given(arrays.arrays(TYPES, arrays.array_shapes(min_dims=0, max_side=4)), st.booleans())
def test_every_recipe_for_any_tensor_can_be_drawn(array, avoid_ties):
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    for recipe in candidates.recipes_for(array, element_type, set(array.shape), avoid_ties):
        if recipe.pattern != "public":
            drawn = recipes.draw(recipe, element_type, array.shape, "salt")
            assert (drawn.shape, drawn.dtype) == (array.shape, array.dtype)
