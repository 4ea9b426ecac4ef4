import pytest
import torch

from gaussiantoken.training.muon import GuardedMuon


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (6, 4, 3, 3)])
def test_updates_match_torch_on_the_flattened_weight(shape):
    initial = torch.randn(shape)
    actual, expected = torch.nn.Parameter(initial.clone()), torch.nn.Parameter(initial.flatten(1).clone())
    optimizer = GuardedMuon([actual], {"weight_decay": 0.1})
    oracle = torch.optim.Muon([expected], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.flatten(1).clone()
        optimizer.apply_update(0.1, torch.tensor(True))
        oracle.step()
    error, update = actual.flatten(1) - expected, expected - initial.flatten(1)
    assert error.norm() < 0.05 * update.norm()  # torch iterates in bf16
