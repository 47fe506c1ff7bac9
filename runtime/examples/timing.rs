//! Times `Session::run` on one thread, with the arguments and streams of `examples/c/any_model.c`.
//!
//! `timing MODEL.so SECONDS < inputs > outputs`

use std::error::Error;
use std::io::{Read, Write};
use std::time::Instant;

use tensorlift_runtime::{Array, Input, Model, Pool, TensorInfo};

fn read_bytes(count: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    std::io::stdin().read_exact(&mut bytes)?;
    Ok(bytes)
}

fn read_tensor(input: &TensorInfo) -> Result<Array, Box<dyn Error>> {
    let shape: Vec<usize> = bytemuck::pod_collect_to_vec(&read_bytes(8 * input.shape.len())?);
    let elements = read_bytes(shape.iter().product::<usize>() * input.dtype.size())?;
    Ok(Array::from_bytes(input.dtype, &shape, elements.into())?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, seconds] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: timing MODEL.so SECONDS < inputs > outputs".into());
    };
    let seconds: f64 = seconds.parse()?;
    // SAFETY: whoever names the file vouches that tensorlift wrote it.
    let mut session = unsafe { Model::load(path)? }.session_with(Pool::new(1))?;
    let arrays = session.entry().inputs.iter().map(read_tensor);
    let arrays = arrays.collect::<Result<Vec<Array>, _>>()?;
    let inputs: Vec<Input> = arrays.iter().map(Input::from).collect();
    for output in session.run(&inputs)? {
        std::io::stdout().write_all(bytemuck::cast_slice(output.shape()))?;
        std::io::stdout().write_all(output.bytes())?;
    }
    for calls in (0..u32::BITS).map(|power| 1_u32 << power) {
        let began = Instant::now();
        (0..calls).try_for_each(|_| session.run(&inputs).map(drop))?;
        let elapsed = began.elapsed().as_secs_f64();
        if elapsed >= seconds / 2.0 {
            eprintln!("{} us", 1e6 * elapsed / f64::from(calls));
            break;
        }
    }
    Ok(())
}
