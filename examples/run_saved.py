"""Run a folder from `xla_backend.lower(...).save(folder)` with jaxlib alone.

python examples/run_saved.py FOLDER INPUTS.npz OUTPUTS.npz
"""

import json
import secrets
import sys
from pathlib import Path

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from safetensors.numpy import load_file

folder, inputs, outputs = map(Path, sys.argv[1:])
jax.config.update("jax_enable_x64", True)

signature = json.loads((folder / "signature.json").read_text())
arrays = {**load_file(folder / "weights.safetensors"), **np.load(inputs), "seed": np.int64(secrets.randbits(63))}

device = jax.devices("cpu")[0]
program = device.client.compile_and_load((folder / "program.mlirbc").read_bytes(), [device], get_compile_options(1, 1))
operands = [jax.device_put(arrays[entry["name"]], device) for entry in signature["inputs"]]
results = program.execute_sharded(operands).disassemble_into_single_device_arrays()

named = {entry["name"]: np.asarray(result) for entry, (result,) in zip(signature["outputs"], results, strict=True)}
if not named.pop("checks_passed", True):
    sys.exit("An index was out of range, or an integer was divided by zero.")
np.savez(outputs, **named)
