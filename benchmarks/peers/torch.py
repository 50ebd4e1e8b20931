"""PyTorch's counterparts of `MLP` and `LSTM`: the same batches and activity penalty, fused Adam."""

from __future__ import annotations

import numpy as np
import torch

from lyapjax.surrogates import LSTM, Dataset, Network

_VALIDATION_BATCH_SIZE = 2048


class _Module(torch.nn.Module):
    def __init__(self, network: Network, input_shape: tuple[int, int], output_count: int) -> None:
        super().__init__()
        self.is_recurrent = isinstance(network, LSTM)
        lag_count, variable_count = input_shape
        input_width = variable_count if self.is_recurrent else lag_count * variable_count
        layer_type = torch.nn.LSTM if self.is_recurrent else torch.nn.Linear
        widths = [input_width] + [network.units] * (network.layers - 1)
        self.layers = torch.nn.ModuleList(layer_type(width, network.units) for width in widths)
        self.output = torch.nn.Linear(network.units, output_count)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        x, activations = x.transpose(0, 1) if self.is_recurrent else x.flatten(1), []
        for layer in self.layers:
            x = layer(x)[0] if self.is_recurrent else torch.relu(layer(x))
            activations.append(x)
        if self.is_recurrent:
            activations[-1] = x[-1]
        return self.output(activations[-1]), activations


def fit_network(network: Network, train: Dataset, valid: Dataset, thread_count: int) -> None:
    """Train for `network.epochs`, with the validation loss after each epoch."""
    torch.set_num_threads(thread_count)
    x, valid_x = _standardize(train.inputs, valid.inputs)
    y, valid_y = _standardize(train.targets, valid.targets)
    module = _Module(network, x.shape[1:], y.shape[1])
    optimizer = torch.optim.Adam(module.parameters(), network.learning_rate, fused=True)
    batch_count = len(x) // network.batch_size
    for _ in range(network.epochs):
        for rows in torch.randperm(len(x)).split(network.batch_size)[:batch_count]:
            predicted, activations = module(x[rows])
            activity = sum(layer.square().sum() for layer in activations) / len(rows)
            loss = torch.nn.functional.mse_loss(predicted, y[rows]) + network.activity * activity
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.inference_mode():
            batches = valid_x.split(_VALIDATION_BATCH_SIZE)
            predicted = torch.cat([module(batch)[0] for batch in batches])
            torch.nn.functional.mse_loss(predicted, valid_y).item()


def _standardize(train: np.ndarray, valid: np.ndarray) -> list[torch.Tensor]:
    mean, scale = train.mean(axis=0), train.std(axis=0)
    return [torch.from_numpy(np.array((x - mean) / scale, np.float32)) for x in (train, valid)]
