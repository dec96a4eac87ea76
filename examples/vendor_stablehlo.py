"""A vendor whose compiler takes StableHLO. Here JAX's own CPU client stands in for that compiler."""

import jax
import torch
import xla_backend
from jax.extend.backend import get_compile_options
from xla_backend import stablehlo
from xla_backend.conformance import check_backend
from xla_transfer import Target, to_array, to_torch

DEVICE = jax.devices("cpu")[0]
jax.config.update("jax_enable_x64", True)
# No `from_dlpack`: this device has memory of its own, so operands go through the host.
TARGET = Target(from_host=lambda array: jax.device_put(array, DEVICE))


class StablehloRuntime:
    def refusal(self, node):
        return stablehlo.refusal(node)

    def compile(self, program):
        lowered = xla_backend.lower(program)
        loaded = DEVICE.client.compile_and_load(lowered.stablehlo_bytecode, [DEVICE], get_compile_options(1, 1))
        takes_seed = any(entry.role == "rng_state" for entry in lowered.signature.inputs)
        promises = program.outputs

        def run(tensors):
            tensors = [*tensors, torch.randint(2**62, ())] if takes_seed else tensors
            arrays = loaded.execute_sharded([to_array(tensor, TARGET).value for tensor in tensors])
            results = [to_torch(array).value for (array,) in arrays.disassemble_into_single_device_arrays()]
            if len(results) > len(promises) and not results.pop():
                raise xla_backend.RunEagerly("a check failed")  # Eager then raises its own error.
            return [
                torch.empty_strided(promise.shape, promise.stride(), dtype=promise.dtype).copy_(result)
                for promise, result in zip(promises, results, strict=True)
            ]

        return run


backend = xla_backend.make_backend(StablehloRuntime(), decompositions=stablehlo.decompositions())

if __name__ == "__main__":
    model, x = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0), torch.randn(5, 2, 16)
    torch.testing.assert_close(torch.compile(model, backend=backend, options={"strict": True})(x), model(x))
    print(xla_backend.stats())
    check_backend(backend)
    print("Every conformance check passed.")
