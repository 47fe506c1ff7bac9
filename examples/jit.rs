//! Compiles a model inside its host, and runs it again and again into the same buffers.
#![deny(unsafe_code)]

use tensorlift::Options;
use tensorlift::ndarray::{Array2, Array4, s};

fn main() -> Result<(), tensorlift::Error> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shapes/model.onnx");
    let model = tensorlift::compile(path, &Options::default().dim("batch", 1))?;
    let mut session = model.session()?;

    let mut image = Array4::<f32>::zeros((1, 1, 16, 16));
    let mut probabilities = Array2::<f32>::zeros((1, 3));
    let mut embedding = Array2::<f32>::zeros((1, 16));
    for arm in 4..7 {
        image.slice_mut(s![0, 0, 8, 8 - arm..=8 + arm]).fill(1.0);
        image.slice_mut(s![0, 0, 8 - arm..=8 + arm, 8]).fill(1.0);
        let mut outputs = [(&mut probabilities).into(), (&mut embedding).into()];
        session.run_into(&[(&image).into()], &mut outputs)?;
        drop(outputs);
        println!(
            "arms of {arm}: ring, box, cross = {:.3}",
            probabilities.row(0)
        );
        assert!(probabilities[[0, 2]] > 0.5, "the model should see a cross");
    }
    Ok(())
}
