//! Decides whether results are those of the unoptimised interpreter.

use tensorlift_array::{Array, DType};
use tensorlift_graph::Graph;
use tensorlift_interpreter::{Error, Interpreter};

use crate::case::{Call, Feed};
use crate::exact::in_f64;
use crate::noise::disturb;

/// How many disturbed runs to try before a difference counts as a fault. Beside a pole, or where a
/// sum must come out exactly whole, only one run in hundreds shows what rounding can do.
pub const THOROUGH: usize = 2000;

/// As many as explain nearly all differences. They are kept for later calls.
pub const USUAL: usize = 48;

/// As many as explain most differences.
pub const HASTY: usize = 3;

/// A difference may be this many times one that a disturbed run showed.
const MARGIN: f64 = 8.0;

/// The outputs of a call, or why it failed.
pub type Outcome = Result<Vec<Array>, String>;

pub struct Judge<'a> {
    graph: &'a Graph,
    pub feeds: Vec<Feed>,
    expected: Vec<Outcome>,
    /// Made when they are first needed.
    disturbed: Vec<Disturbed>,
}

/// A disturbed copy of the graph, and the outcome of each call that it has made.
struct Disturbed {
    interpreter: Interpreter,
    outcomes: Vec<Option<Outcome>>,
}

/// Makes the calls in turn, on one set of states.
pub fn interpret(graph: &Graph, feeds: &[Feed]) -> Vec<Result<Vec<Array>, Error>> {
    let mut interpreter = Interpreter::new(graph.clone());
    feeds
        .iter()
        .map(|feed| interpreter.run(feed.entry, &feed.inputs))
        .collect()
}

pub fn outcomes(results: Vec<Result<Vec<Array>, Error>>) -> Vec<Outcome> {
    results
        .into_iter()
        .map(|result| result.map_err(|error| error.to_string()))
        .collect()
}

impl<'a> Judge<'a> {
    /// Fails if the graph lacks a check that it needs.
    pub fn new(graph: &'a Graph) -> Result<Judge<'a>, String> {
        graph.verify().map_err(|error| error.0)?;
        let feeds: Vec<_> = Call::all(graph)
            .iter()
            .map(|call| call.feed(graph))
            .collect();
        let results = interpret(graph, &feeds);
        let mut errors = results.iter().filter_map(|result| result.as_ref().err());
        if let Some(error) = errors.find(|error| !matches!(error, Error::Check { .. })) {
            return Err(error.to_string());
        }
        Ok(Judge {
            graph,
            feeds,
            expected: outcomes(results),
            disturbed: Vec::new(),
        })
    }

    /// Describes the first difference that rounding does not explain.
    pub fn compare(&mut self, found: &[Outcome], runs: usize) -> Result<(), String> {
        for (call, (expected, found)) in self.expected.clone().iter().zip(found).enumerate() {
            // The outputs and positions of the elements that differ.
            let mut differences = Vec::new();
            let comparable = has_same_form(expected, found);
            if let (true, Ok(expected), Ok(found)) = (comparable, expected, found) {
                for (output, (expected, found)) in expected.iter().zip(found).enumerate() {
                    let differing = notable_differences(expected, found).into_iter();
                    differences.extend(differing.map(|(position, a, b)| (output, position, a, b)));
                }
            }
            for run in 0..runs {
                if comparable && differences.is_empty() {
                    break;
                }
                let disturbed = self.disturbed(run, call);
                if !has_same_form(expected, disturbed) {
                    // Rounding decides a check or a size, and with it the states from here on.
                    return Ok(());
                }
                differences.retain(|&(output, position, expected, found)| {
                    let array = &disturbed.as_ref().unwrap()[output];
                    let moved = distance(array, expected, element(array, position));
                    moved.map(|moved| MARGIN * moved) < distance(array, expected, found)
                });
            }
            if !comparable {
                return Err(format!(
                    "call {call} must give {expected:?}, found {found:?}"
                ));
            }
            if let (Some(&(output, position, a, b)), Ok(arrays)) = (differences.first(), expected) {
                let (array, count) = (&arrays[output], differences.len());
                let (a, b, shape) = (
                    array.dtype().decode(a),
                    array.dtype().decode(b),
                    array.shape(),
                );
                let exact = || {
                    let arrays = in_f64(self.graph, &self.feeds)?.swap_remove(call).ok()?;
                    let number = arrays[output]
                        .dtype()
                        .decode(arrays[output].bits().nth(position)?);
                    Some(format!("; in f64 it is {number:?}"))
                };
                let exact = (runs == THOROUGH).then(exact).flatten().unwrap_or_default();
                return Err(format!(
                    "call {call}, output {output}: element {position} of {shape:?} must be {a:?}, found {b:?} ({count} differ){exact}"
                ));
            }
        }
        Ok(())
    }

    fn disturbed(&mut self, run: usize, call: usize) -> &Outcome {
        if run >= USUAL {
            self.disturbed.truncate(USUAL);
        }
        if run >= self.disturbed.len() {
            self.disturbed.push(Disturbed {
                interpreter: Interpreter::new(disturb(self.graph, run as u64)),
                outcomes: vec![None; self.feeds.len()],
            });
        }
        let Disturbed {
            interpreter,
            outcomes,
        } = &mut self.disturbed[run.min(USUAL)];
        // Only states tie a call to the earlier ones.
        let first = if self.graph.states.is_empty() {
            call
        } else {
            0
        };
        for (outcome, feed) in outcomes[first..=call].iter_mut().zip(&self.feeds[first..]) {
            outcome.get_or_insert_with(|| {
                let result = interpreter.run(feed.entry, &feed.inputs);
                result.map_err(|error| error.to_string())
            });
        }
        outcomes[call].as_ref().unwrap()
    }
}

/// Positions and bit patterns. A few last places of a typical element need no explanation.
fn notable_differences(expected: &Array, found: &Array) -> Vec<(usize, u64, u64)> {
    if expected == found {
        return Vec::new();
    }
    let dtype = expected.dtype();
    let slack = match dtype {
        DType::F32 => 16.0 * f64::from(f32::EPSILON),
        DType::F64 => 16.0 * f64::EPSILON,
        _ => 0.0,
    };
    let sample = expected
        .bits()
        .step_by(expected.size() / 64 + 1)
        .map(|bits| dtype.decode(bits).abs());
    let mut sample: Vec<f64> = sample.filter(|size| size.is_finite()).collect();
    sample.sort_by(f64::total_cmp);
    let typical = sample
        .get(sample.len().saturating_sub(1) / 2)
        .copied()
        .unwrap_or(0.0);
    let is_notable = |a, b| {
        let allowed = slack * dtype.decode(a).abs().max(typical);
        distance(expected, a, b).is_some_and(|gap| !(0.0 < gap && gap < allowed))
    };
    let pairs = expected.bits().zip(found.bits()).enumerate();
    pairs
        .filter(|&(_, (a, b))| a != b && is_notable(a, b))
        .map(|(position, (a, b))| (position, a, b))
        .collect()
}

/// Whether both fail, or both give arrays of the same types.
fn has_same_form(a: &Outcome, b: &Outcome) -> bool {
    let form = |array: &Array| (array.dtype(), array.shape().to_vec());
    match (a, b) {
        (Ok(a), Ok(b)) => a.iter().map(form).eq(b.iter().map(form)),
        _ => a.is_err() && b.is_err(),
    }
}

fn element(array: &Array, position: usize) -> u64 {
    let size = array.dtype().size();
    let bytes = array.bytes()[position * size..][..size].iter().rev();
    bytes.fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// How far apart two elements are, unless they are the same. The two zeros are 0 apart.
fn distance(like: &Array, a: u64, b: u64) -> Option<f64> {
    let (x, y) = (like.dtype().decode(a), like.dtype().decode(b));
    let gap = Some((x - y).abs()).filter(|gap| like.dtype().is_float() && !gap.is_nan());
    (a != b && !(x.is_nan() && y.is_nan())).then_some(gap.unwrap_or(f64::INFINITY))
}

#[test]
fn the_judge_allows_rounding_and_nothing_else() {
    let graph = |nodes: &str| -> Graph {
        let start = "metadata call = \"3\"\nv0: f32[300] = input x\nv1: f32[300] = constant";
        format!("{start} {nodes}\noutput v9").parse().unwrap()
    };
    let cases = [
        (
            "[3]\nv2 = div v0, v1\nv9 = exp v2",
            "[0.33333334]\nv2 = mul v0, v1\nv9 = exp v2",
            true,
        ),
        (
            "[1000]\nv2 = add v0, v1\nv9 = sub v2, v1",
            "[1]\nv9 = mul v0, v1",
            true,
        ),
        (
            "[3]\nv2 = div v0, v1\nv9 = exp v2",
            "[0.3333]\nv2 = mul v0, v1\nv9 = exp v2",
            false,
        ),
        (
            "[0]\nv2 = mul v0, v1\nv9 = add v2, v1",
            "[0]\nv9 = mul v0, v1",
            false,
        ),
        (
            "[0]\nv2 = less v0, v1\nv9 = not v2",
            "[0]\nv9 = less_equal v1, v0",
            false,
        ),
    ];
    for (original, rewritten, allowed) in cases {
        let original = graph(original);
        let mut judge = Judge::new(&original).unwrap();
        let found = outcomes(interpret(&graph(rewritten), &judge.feeds));
        assert_eq!(
            judge.compare(&found, THOROUGH).is_ok(),
            allowed,
            "{rewritten}"
        );
    }
}
