"""A linear layer for decoding on a CPU."""

from torch import Tensor, nn

_FEW_ROWS = 128


class _DecodeLinear(nn.Linear):
    """With few rows, BLAS is about a quarter faster when the weight is the left operand."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.flatten(0, -2)
        if len(rows) > _FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ rows.T).T.contiguous().unflatten(0, input.shape[:-1])
        return output if self.bias is None else output.add_(self.bias)


def tune_for_decoding(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.device.type == "cpu":
            module.__class__ = _DecodeLinear
