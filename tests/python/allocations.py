"""Steps into the binding's allocations."""

import torch
from torch.overrides import TorchFunctionMode


class after_each_allocation(TorchFunctionMode):
    """In its `with` block, `action` gets each tensor that this thread's calls allocate."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is torch.empty_strided or str(function).startswith("expertd_binding."):
            for tensor in result if isinstance(result, tuple) else (result,):
                self._action(tensor)
        return result
