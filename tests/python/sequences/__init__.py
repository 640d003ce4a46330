"""Seeded sequences of `deep_ep` calls, for expertd's module and for DeepEP's own.

A sequence interleaves a few *flows*. A flow is the life of one batch, from its dispatch to its last
combine, written as a generator that yields wherever another flow may make a call. Flows use only
DeepEP's public calls, and only in ways that DeepEP 2.1 accepts.
"""
