"""A convolution whose kernel is packed, as a matrix [out, in x kernel]."""

from torch import nn

from torch_bridge.holder import Holder

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class QuantConvolution(Holder):
    """Mixed into a class of convolution, whose own `forward` decodes the kernel at each call."""

    def to_float(self) -> None:
        """Becomes its original class again, with the kernel decoded."""
        self._restore()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}"
