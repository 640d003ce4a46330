"""The sizes of a group's domains, under the path that they have in DeepEP 2."""

from deep_ep._elastic_base import get_logical_domain_size, get_physical_domain_size

__all__ = ["get_logical_domain_size", "get_physical_domain_size"]
