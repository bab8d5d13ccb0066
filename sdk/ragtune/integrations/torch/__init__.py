"""A kernel or a model as a `torch.nn.Module`. Importing this registers the operator `torch.ops.ragtune.call`."""

from ragtune.integrations.torch.module import RagtuneModule, as_module

__all__ = ["RagtuneModule", "as_module"]
