"""Engines train the replicas. They know nothing of logging or theory.

A *replica* is one independent run of a model. An engine holds each replica's moving rows as N
weights (the weights engine) or as a few coordinates (the overlap engine, `reduced.py`). Each of the
two has a torch back end in `eager/` and a compiled one in `compiled/`. `base.py` has their
interface, and `selection.py` chooses among them.
"""
