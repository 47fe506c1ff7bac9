//! A library with a model inside it. Programs that use it need no compiler and no model file.

use ndarray::ArrayView4;
use tensorlift_runtime::{Error, Model, Session, abi};

unsafe extern "C" {
    safe fn shapes_describe() -> *const abi::Descriptor;
}

/// Tells rings, boxes and crosses apart.
pub struct Classifier(Session);

impl Classifier {
    pub fn new() -> Result<Classifier, Error> {
        // SAFETY: the build script compiled this model.
        let model = unsafe { Model::linked(shapes_describe())? };
        Ok(Classifier(model.session()?))
    }

    /// Names the shape in each 16 x 16 picture of `[batch, 1, 16, 16]`.
    pub fn classify(&mut self, images: ArrayView4<'_, f32>) -> Result<Vec<&'static str>, Error> {
        let outputs = self.0.run(&[images.into()])?;
        let probabilities = outputs[0].values::<f32>().expect("the model gives f32");
        let likeliest = |row: &[f32]| {
            (0..3).fold(
                0,
                |best, next| if row[next] > row[best] { next } else { best },
            )
        };
        let names = probabilities
            .chunks(3)
            .map(|row| ["ring", "box", "cross"][likeliest(row)]);
        Ok(names.collect())
    }
}

#[test]
fn it_tells_a_cross_from_a_box() {
    use ndarray::{Array4, s};

    let mut images = Array4::zeros((2, 1, 16, 16));
    images.slice_mut(s![0, 0, 8, 3..14]).fill(1.0);
    images.slice_mut(s![0, 0, 3..14, 8]).fill(1.0);
    images.slice_mut(s![1, 0, 3..13, 3..13]).fill(1.0);
    images.slice_mut(s![1, 0, 4..12, 4..12]).fill(0.0);
    let names = Classifier::new().unwrap().classify(images.view());
    assert_eq!(names, Ok(vec!["cross", "box"]));
}
