"""Every private name of torch that the runtime uses. Both skip Python code that would cost a small call dearly."""

from collections.abc import Callable

import torch

# What torch.compile's own code allocates with: the caching allocator of the current GPU, without torch's dispatcher.
allocate_strided: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

# `torch.cuda.current_device`, without its check that CUDA has started. A CPU build of torch has only the public name.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
