//! Damages the conformance tests' models. Each must be refused or give a valid graph.
//!
//! `TENSORLIFT_MUTANTS` sets how many mutants each model gets.

use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::*;

/// Larger models are spelled out from operators that the small ones cover.
const MAX_MODEL_BYTES: u64 = 4000;

const NUMBERS: [i64; 14] = [
    0,
    1,
    2,
    3,
    5,
    -1,
    -2,
    -7,
    33,
    1 << 20,
    i32::MAX as i64,
    1 << 40,
    i64::MAX,
    i64::MIN,
];

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<'a, T>(&mut self, items: &'a mut [T]) -> Option<&'a mut T> {
        items.get_mut(self.below(items.len().max(1)))
    }

    fn number(&mut self) -> i64 {
        NUMBERS[self.below(NUMBERS.len())]
    }

    /// Drops an item, adds `new`, or replaces an item by it.
    fn edit<T>(&mut self, items: &mut Vec<T>, new: T) {
        let (position, action) = (self.below(items.len() + 1), self.below(3));
        let removed = position..items.len().min(position + usize::from(action != 0));
        items.splice(removed, (action != 1).then_some(new));
    }

    fn damage(&mut self, graph: &mut GraphProto) -> Option<()> {
        let number = self.number();
        match self.below(8) {
            0..=2 => {
                let tensor = self.pick(&mut graph.input)?.ty.as_mut()?.tensor.as_mut()?;
                let dimension = Dimension {
                    dim_value: Some(number),
                    ..Default::default()
                };
                match self.below(8) {
                    0 => tensor.elem_type = self.below(29) as i32,
                    1 => tensor.shape.as_mut()?.dim.clear(),
                    _ => self.edit(&mut tensor.shape.as_mut()?.dim, dimension),
                }
            }
            3 => {
                // An input becomes a list of constants.
                let name = self.pick(&mut graph.input)?.name.clone();
                let int64_data: Vec<i64> = (0..self.below(5)).map(|_| self.number()).collect();
                let dims = if int64_data.len() == 1 && number < 2 {
                    vec![]
                } else {
                    vec![int64_data.len() as i64]
                };
                graph.initializer.push(TensorProto {
                    data_type: DType::I64 as i32,
                    int64_data,
                    ..stored(&name, &dims, &[])
                });
            }
            4 => {
                let node = self.pick(&mut graph.node)?;
                let name = self.pick(&mut node.input).cloned().unwrap_or_default();
                if number < 2 {
                    self.edit(&mut node.input, name)
                } else {
                    self.edit(&mut node.output, "spare".into())
                }
            }
            5 if !graph.initializer.is_empty() => {
                let tensor = self.pick(&mut graph.initializer)?;
                *self.pick(&mut tensor.int64_data)? = number;
            }
            _ => {
                let node = self.pick(&mut graph.node)?;
                let attribute = self.pick(&mut node.attribute)?;
                attribute.i = attribute.i.map(|_| number);
                attribute.f = attribute.f.map(|_| number as f32 / self.below(3) as f32);
                self.edit(&mut attribute.ints, number);
                self.damage(attribute.g.as_mut()?)?;
            }
        }
        Some(())
    }
}

fn small_models() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let suite = |name| {
        fs::read_dir(root.join(name))
            .unwrap_or_else(|_| panic!("{name} is missing; run scripts/setup"))
    };
    let folders = ["tests/cases", "target/model-tests", "target/node-tests"]
        .into_iter()
        .flat_map(suite);
    let mut models: Vec<PathBuf> = folders
        .map(|folder| folder.unwrap().path().join("model.onnx"))
        .collect();
    models.retain(|path| {
        path.metadata()
            .is_ok_and(|file| file.len() < MAX_MODEL_BYTES)
    });
    models.sort();
    models
}

#[test]
fn damaged_models_never_panic() {
    let count = env::var("TENSORLIFT_MUTANTS").map_or(8, |count| count.parse().unwrap());
    let (mut dice, mut panicked, mut accepted) = (Dice(count), Vec::new(), 0);
    for path in small_models() {
        let original = ModelProto::decode(&fs::read(&path).unwrap()[..]).unwrap();
        for _ in 0..count {
            let mut mutant = original.clone();
            for _ in 0..=dice.below(3) {
                dice.damage(mutant.graph.as_mut().unwrap());
            }
            match catch_unwind(|| import(&mutant, &Options::default()).is_ok()) {
                Ok(imported) => accepted += usize::from(imported),
                Err(_) => panicked.push(format!("{}: {mutant:?}", path.display())),
            }
        }
    }
    assert!(
        panicked.is_empty(),
        "{} mutants panicked; the first is of {}",
        panicked.len(),
        panicked[0]
    );
    assert!(
        accepted > 1000,
        "only {accepted} mutants got through the importer"
    );
}
