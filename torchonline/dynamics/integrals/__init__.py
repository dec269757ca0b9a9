"""The mean of any error function over Gaussian fields, where no closed form gives it.

The fields are integrated along parallel *lines*, which are cut wherever the function jumps. So a
thin region of mistakes is measured as well as a wide one. `jumps.py` says where to cut, `lines.py`
cuts, and `kernel.py` evaluates. Across the lines, `quadrature.py` serves up to two fields and
`sampling.py` more. `means.py` turns a `State` into such integrals.
"""
