"""Selection of the device that a program runs on."""

import contextlib
from typing import Any

import jax
import numpy as np

from vbjax.backend.namespace import is_under_transformation

# The size of the data, in array elements, below which a single fit runs on the CPU. An accelerator
# would take longer to compile than the CPU takes to fit, and it idles at each step of a recursion.
MIN_ACCELERATOR_DATA_SIZE = 2**22


def _get_platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device)


def is_cpu_default() -> bool:
    """Return whether JAX's default device is a CPU. JAX retraces a function when that changes."""
    return _get_platform() == "cpu"


def choose_by_device[Option](*, cpu: Option, accelerator: Option) -> Option:
    """Return the option for JAX's default device. Both must give the same results."""
    return cpu if is_cpu_default() else accelerator


def get_local_devices() -> list[Any]:
    """Return this process's devices on the platform of JAX's default device."""
    return jax.local_devices(backend=_get_platform())


def get_default_device() -> Any:
    """Return the device on which JAX runs a program whose inputs are not committed to one."""
    device = jax.default_device.value
    return device if hasattr(device, "platform") else get_local_devices()[0]


def use_device_for_single_fit(data: object) -> contextlib.AbstractContextManager[Any]:
    """Return a context that runs a small untraced fit on the CPU, unless the user set a device."""
    if is_cpu_default() or jax.default_device.value or is_under_transformation():
        return contextlib.nullcontext()
    enabled_platforms = jax.config.values["jax_platforms"] or "cpu"
    data_size = sum(map(np.size, jax.tree.leaves(data)))
    if "cpu" in enabled_platforms and data_size < MIN_ACCELERATOR_DATA_SIZE:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()
