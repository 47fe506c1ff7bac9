//! A host with no compiler in it. It loads the shared object named on the command line, and runs it
//! on zeros from four threads.

use std::io::Write;

use tensorlift_runtime::{Array, Error, Input, Model, Pool, TensorInfo};

/// Zeros of an input's type, with 1 for each symbolic extent.
fn zeros(input: &TensorInfo) -> Array {
    let extents = input.shape.iter().map(|extent| extent.fixed().unwrap_or(1));
    let shape: Vec<usize> = extents.collect();
    let bits = std::iter::repeat_n(0, shape.iter().product());
    Array::from_bits(input.dtype, &shape, bits).expect("the bits fill the shape")
}

fn serve(model: &Model) -> Result<Vec<Array>, Error> {
    // Each caller has a session of its own. These already keep the cores busy, so calls do not split.
    let mut session = model.session_with(Pool::new(1))?;
    let arrays: Vec<Array> = session.entry().inputs.iter().map(zeros).collect();
    let inputs: Vec<Input> = arrays.iter().map(Input::from).collect();
    session.run(&inputs)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: host MODEL.so")?;
    // SAFETY: whoever names the file vouches that tensorlift wrote it.
    let model = unsafe { Model::load(path)? };
    let results = std::thread::scope(|scope| {
        let callers = [(); 4].map(|()| scope.spawn(|| serve(&model)));
        callers.map(|caller| caller.join().expect("a call does not panic"))
    });
    for (caller, outputs) in results.into_iter().enumerate() {
        for (info, output) in model.description().entries[0].outputs.iter().zip(outputs?) {
            writeln!(
                std::io::stdout(),
                "thread {caller}: {} = {output}",
                info.name
            )?;
        }
    }
    Ok(())
}
