//! Checks a call's inputs, and converts between what callers pass and what graphs hold.

use tensorlift_graph::{Array, DType, Entry, Graph, Port, Type};

use crate::Error;
use crate::evaluate::Bindings;

/// Checks `inputs` against the entry point, binds the symbols in their shapes, and unpacks them.
pub fn accept(
    graph: &Graph,
    entry: &Entry,
    inputs: &[Array],
    bindings: &mut Bindings,
) -> Result<Vec<Array>, Error> {
    if inputs.len() != entry.inputs.len() {
        let names = entry.inputs.iter().map(|port| format!("`{}`", port.name));
        return Err(Error::Input(format!(
            "`{}` takes {} inputs ({}), found {}",
            entry.name,
            entry.inputs.len(),
            names.collect::<Vec<_>>().join(", "),
            inputs.len()
        )));
    }
    let mut bound = Vec::new();
    for ((port, &parameter), input) in entry.inputs.iter().zip(&entry.body.parameters).zip(inputs) {
        let declared = port.declared(graph.ty(parameter));
        let mismatch = |detail: String| {
            let (name, found) = (&port.name, Type::of(input));
            Error::Input(format!(
                "input `{name}` must be {declared}{detail}, found {found}"
            ))
        };
        if (declared.dtype, declared.rank()) != (input.dtype(), input.rank()) {
            return Err(mismatch(String::new()));
        }
        for (dim, &extent) in declared.shape.iter().zip(input.shape()) {
            let extent = i64::try_from(extent).unwrap_or(i64::MAX);
            match (dim.as_symbol(), bindings.value(dim)) {
                (_, Ok(expected)) if expected == extent => {}
                (Some(symbol), Ok(expected)) => {
                    return Err(mismatch(format!(" with {symbol} = {expected}")));
                }
                (Some(symbol), Err(_)) => {
                    bindings.set(symbol, extent);
                    bound.push((port, symbol.clone()));
                }
                (None, _) => return Err(mismatch(String::new())),
            }
        }
    }
    for (port, symbol) in bound {
        let in_input = |cause| Error::Input(format!("input `{}`: {cause}", port.name));
        bindings.check(&symbol).map_err(in_input)?;
    }
    let unpack = |(port, input): (&Port, &Array)| match port.complex {
        true => retype(input, DType::F32, &[input.shape(), &[2]].concat()),
        false => input.clone(),
    };
    Ok(entry.inputs.iter().zip(inputs).map(unpack).collect())
}

/// An output as callers see it.
pub fn present(port: &Port, output: Array) -> Array {
    match port.complex {
        true => retype(&output, DType::C64, &output.shape()[..output.rank() - 1]),
        false => output,
    }
}

fn retype(array: &Array, dtype: DType, shape: &[usize]) -> Array {
    Array::from_bytes(dtype, shape, array.bytes().clone()).expect("a c64 is a pair of f32")
}
