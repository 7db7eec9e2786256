"""XLA's custom calls from TensorFlow. Its own operation for them cannot fix how arrays lie in memory, so the call is
given as a small StableHLO module."""

from collections.abc import Sequence

from t5_finetune.machine.tensorflow import tf
from t5_finetune.model.batch import Buffer, Tensor

_ELEMENT_TYPES = {"bfloat16": "bf16", "float32": "f32", "int32": "i32", "uint8": "ui8"}
_CALLING_CONVENTION = 9  # of XlaCallModule


def _type(array: Buffer) -> str:
    return f"tensor<{'x'.join([*map(str, array.shape), _ELEMENT_TYPES[array.dtype]])}>"


def _layouts(arrays: Sequence[Buffer]) -> str:
    return ", ".join(f"dense<{list(reversed(array.axes))}> : tensor<{len(array.axes)}xindex>" for array in arrays)


def custom_call(target: str, settings: str, operands: Sequence[Tensor], results: Sequence[Buffer]) -> Sequence[Tensor]:
    from tensorflow.compiler.tf2xla.python.xla import call_module

    inputs = [Buffer(tuple(tensor.shape), tensor.dtype.name, tuple(range(len(tensor.shape)))) for tensor in operands]
    names = [f"%input{number}" for number in range(len(inputs))]
    parameters = ", ".join(f"{name}: {_type(array)}" for name, array in zip(names, inputs, strict=True))
    input_types, result_types = ", ".join(map(_type, inputs)), ", ".join(map(_type, results))
    returned = ", ".join(f"%result#{number}" for number in range(len(results)))
    escaped = settings.replace('"', '\\"')
    module = f"""
    func.func public @main({parameters}) -> ({result_types}) {{
      %result:{len(results)} = stablehlo.custom_call @"{target}"({", ".join(names)}) {{
        api_version = 2 : i32, backend_config = "{escaped}",
        operand_layouts = [{_layouts(inputs)}], result_layouts = [{_layouts(results)}]
      }} : ({input_types}) -> ({result_types})
      return {returned} : {result_types}
    }}"""
    dtypes, shapes = [tf.as_dtype(array.dtype) for array in results], [array.shape for array in results]
    # The benchmarks lower it on a CPU, for another compiler.
    platform = {"platforms": ["CUDA"], "disabled_checks": ["platform"]}
    return call_module(operands, version=_CALLING_CONVENTION, module=module, Tout=dtypes, Sout=shapes, **platform)
