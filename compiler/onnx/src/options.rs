//! What callers can settle about a model before it is compiled.

use tensorlift_array::Array;

/// Fixes parts of a model. By default, nothing is fixed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Values for named dimensions.
    pub dims: Vec<(String, usize)>,
    /// Whole shapes for inputs. They also fix the dimensions that these inputs name.
    pub shapes: Vec<(String, Vec<usize>)>,
    /// Inputs that become constants. Each value is converted to the input's element type, and a
    /// scalar or a vector takes the input's shape if that is fixed.
    pub constants: Vec<(String, Array)>,
    /// The values to compute in place of the model's outputs, if not empty. Inputs that they do
    /// not need are dropped.
    pub outputs: Vec<String>,
    /// The seed of the random operators. It overrides the seeds in the model.
    pub seed: Option<u64>,
}
