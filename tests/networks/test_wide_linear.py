import pytest
import torch

from lit_rl.networks import wide_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("second_derivative", [False, True])
def test_it_equals_a_plain_layer(second_derivative, monkeypatch):
    monkeypatch.setattr(wide_linear, "onednn_is_faster", lambda: True)
    layer, x = wide_linear.WideLinear(300, 200), torch.randn(150, 600)[:, ::2].requires_grad_()
    outputs = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert "Affine" in outputs[0].grad_fn.name()

    def derivatives(output):
        loss = output.tanh().sum()
        if second_derivative:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return output, torch.autograd.grad(loss, [x, *layer.parameters()])

    torch.testing.assert_close(*map(derivatives, outputs), atol=1e-4, rtol=1e-4)
