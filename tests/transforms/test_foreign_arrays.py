import torch

import murni


def test_a_pytorch_tensor_is_an_argument_like_any_array():
    total, batch = murni.jit(lambda x: x.sum()), torch.ones(3)
    for expected in (3, 6, 12):
        result = total(batch)
        assert isinstance(result, murni.Array)
        assert result == expected
        batch *= 2
