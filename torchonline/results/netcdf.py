"""Datasets to the bytes of a netCDF-4 file and back, with checksums.

HDF5's own checksums cover the numbers and the file's structure, and every netCDF reader checks
them. They leave out its heap of text, which holds labels and attributes. So a digest of the whole
file follows its end. Other readers ignore that digest, and HDF5 drops it if the file is edited.
"""

import hashlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

_MARK = b"torchonline sha256 "
_TAIL = len(_MARK) + hashlib.sha256().digest_size


def to_bytes(attributes: Mapping[str, object], groups: Mapping[str, xr.Dataset]) -> memoryview:
    """Not by `to_netcdf`, which cannot set the layout, and imports Dask or takes locks on it."""
    import h5netcdf

    content = io.BytesIO()
    # Layouts before that of HDF5 1.10 have no checksums on their structure.
    with h5netcdf.File(content, "w", libver="v110") as file:
        file.attrs.update(attributes)
        for name, dataset in groups.items():
            _write_group(file.create_group(name), dataset)
    digest = hashlib.sha256(content.getbuffer()).digest()
    content.seek(0, io.SEEK_END)
    content.write(_MARK + digest)
    return content.getbuffer()


def _write_group(group: Any, dataset: xr.Dataset) -> None:
    import h5py

    group.dimensions = dataset.sizes
    group.attrs.update(dataset.attrs)
    if others := [str(name) for name in dataset.coords if name not in dataset.sizes]:
        group.attrs["coordinates"] = " ".join(others)
    for name, variable in dataset.variables.items():
        if variable.dtype.kind in "bmM":  # netCDF has no booleans or dates
            variable = xr.conventions.encode_cf_variable(variable)
        data = variable.values
        is_text = data.dtype.kind in "OTU"
        group.create_variable(
            name,
            variable.dims,
            h5py.string_dtype() if is_text else data.dtype,
            data.astype(object) if is_text else data,
            fillvalue=np.nan if data.dtype.kind == "f" else None,
            fletcher32=not is_text and data.ndim > 0,
        ).attrs.update(variable.attrs)


def from_bytes(content: bytes) -> xr.DataTree:
    """Files of the first release have no checksums, and are read without."""
    body, tail = memoryview(content)[:-_TAIL], content[-_TAIL:]
    if tail.startswith(_MARK) and tail != _MARK + hashlib.sha256(body).digest():
        raise ValueError("its checksum does not match")
    with xr.open_datatree(content, engine="h5netcdf") as opened:
        return opened.load()
