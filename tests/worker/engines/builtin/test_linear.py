import pytest
import torch

from worker.engines.builtin.linear import UnquantizedLinear


@pytest.mark.parametrize("has_bias", [False, True])
def test_packed_weights_give_the_plain_product_for_any_number_of_rows(has_bias):
    torch.manual_seed(0)
    weight, bias = torch.randn(50, 24), torch.randn(50) if has_bias else None
    packed, plain = UnquantizedLinear.packed(weight, bias), UnquantizedLinear(weight, bias)
    for count in (0, 1, 3, 16, 17, 128, 129, 300):
        rows = torch.randn(count, 48)[:, :24]
        torch.testing.assert_close(packed(rows), plain(rows))
