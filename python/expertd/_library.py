"""The wheel's native files. Nothing loads them before a call needs them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from expertd.errors import Error

NATIVE = Path(__file__).parent / "_native"


class _Binding:
    """Stands for the module expertd._binding, and takes over its functions at the first use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            raise Error(f"expertd needs PyTorch 2.11 or later, and this is {torch.__version__}")
        try:
            import expertd._binding
        except ImportError as error:
            raise Error(f"cannot load the binding ({error}); install expertd with pip") from None
        function = vars(self)[name] = getattr(expertd._binding, name)
        return function


if TYPE_CHECKING:
    from expertd import _binding as native
else:
    native = _Binding()

__all__ = ["NATIVE", "native"]
