"""Datasets to the bytes of a netCDF-4 file and back, with checksums.

HDF5's own checksums cover the numbers and the file's structure, and every netCDF reader checks
them. They leave out its heap of text, which holds labels and attributes. So a digest of the whole
file follows its end. Other readers ignore that digest, and HDF5 drops it if the file is edited.
"""

import hashlib
import io
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

_MARK = b"torchonline sha256 "
_TAIL = len(_MARK) + hashlib.sha256().digest_size
_WITHOUT_LABELS = "This is a netCDF dimension but not a netCDF variable."  # as the format words it


def to_bytes(attributes: Mapping[str, object], groups: Mapping[str, xr.Dataset]) -> bytes:
    """Write the file with h5py: `to_netcdf` cannot set the layout, and h5netcdf is slow."""
    import h5py

    content = io.BytesIO()
    # Layouts before that of HDF5 1.10 have no checksums on their structure.
    with h5py.File(content, "w", libver="v110", track_order=True) as file:
        _set_attributes(file, attributes)
        free_ids = itertools.count()
        for name, dataset in groups.items():
            _write_group(file.create_group(name, track_order=True), dataset, free_ids)
    digest = hashlib.sha256(content.getbuffer()).digest()
    content.seek(0, io.SEEK_END)
    content.write(_MARK + digest)
    return content.getvalue()


def _write_group(group: Any, dataset: xr.Dataset, free_ids: Iterator[int]) -> None:
    """Write one dataset. A netCDF-4 dimension is an HDF5 dimension scale with a unique id."""
    _set_attributes(group, dataset.attrs)
    if others := [str(name) for name in dataset.coords if name not in dataset.sizes]:
        group.attrs["coordinates"] = " ".join(others)
    stored = {name: _write_variable(group, name, x) for name, x in dataset.variables.items()}
    ids = dict(zip(dataset.sizes, free_ids, strict=False))
    for name, size in dataset.sizes.items():
        label = name if name in stored else f"{_WITHOUT_LABELS}{size:10}"
        if name not in stored:
            stored[name] = group.create_dataset(name, (size,), ">f4", track_order=True)
        stored[name].make_scale(label)
        stored[name].attrs["_Netcdf4Dimid"] = np.int32(ids[name])
    for name, variable in dataset.variables.items():
        if variable.dims:
            own = np.array([ids[dimension] for dimension in variable.dims], np.int32)
            stored[name].attrs["_Netcdf4Coordinates"] = own
        for axis, dimension in enumerate(() if name in ids else variable.dims):
            stored[name].dims[axis].attach_scale(stored[dimension])


def _write_variable(group: Any, name: Any, variable: xr.Variable) -> Any:
    import h5py

    if variable.dtype.kind in "bmM":  # netCDF has no booleans or dates
        variable = xr.conventions.encode_cf_variable(variable)
    data = variable.values
    is_text, is_float = data.dtype.kind in "OTU", data.dtype.kind == "f"
    stored = group.create_dataset(
        name,
        data.shape,
        h5py.string_dtype() if is_text else data.dtype,
        data.astype(object) if is_text else data,
        fillvalue=np.nan if is_float else None,
        fletcher32=not is_text and data.ndim > 0,
        track_order=True,
    )
    if is_float:
        _set_attributes(stored, {"_FillValue": data.dtype.type(np.nan)})
    _set_attributes(stored, variable.attrs)
    return stored


def _set_attributes(owner: Any, attributes: Mapping[Any, Any]) -> None:
    for name, value in attributes.items():  # netCDF's numbers come in arrays
        owner.attrs[name] = np.array([value]) if isinstance(value, numbers.Number) else value


def from_bytes(content: bytes) -> xr.DataTree:
    """Read a file, and check its digest. Files of the first release have none."""
    body, tail = memoryview(content)[:-_TAIL], content[-_TAIL:]
    if tail.startswith(_MARK) and tail != _MARK + hashlib.sha256(body).digest():
        raise ValueError("its checksum does not match")
    with xr.open_datatree(content, engine="h5netcdf") as opened:
        return opened.load()
