//! Counter-based random numbers that match TensorFlow's.

mod binomial;
mod philox;
mod threefry;

use tensorlift_graph::{Array, DType, Dim, Op};

use crate::error::{ensure, invalid};
use crate::ops::source::index_dtype;
use crate::{Builder, Error, Ints, Operand, Result, Tensor, Variable};

/// The variable of the graph's own generator: Philox's three words, and a fourth that asks for a seed from entropy.
pub(crate) const OWN_STATE: &str = "random_state";

/// How a generator turns its counter into bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Philox 4x32-10. The state is `[counter low, counter high, key]`.
    Philox,
    /// ThreeFry 2x32-20. The state is `[counter, key]`.
    ThreeFry,
}

/// From TensorFlow's ids: 1 is Philox, 2 is ThreeFry, and 3 chooses Philox.
impl TryFrom<i64> for Algorithm {
    type Error = Error;

    fn try_from(id: i64) -> Result<Algorithm> {
        match id {
            1 | 3 => Ok(Algorithm::Philox),
            2 => Ok(Algorithm::ThreeFry),
            _ => Err(invalid!("{id} is not the id of a random number algorithm")),
        }
    }
}

/// A generator: an algorithm, and a variable of `i64` words that each draw advances.
///
/// Draws happen at every run, in the order that they were built, and carry no gradient.
#[derive(Clone, Copy, Debug)]
pub struct Rng<'g> {
    /// Absent if the state's first word names it.
    algorithm: Option<Algorithm>,
    state: Variable<'g>,
}

/// The distributions that both algorithms draw.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Distribution {
    Bits,
    Uniform,
    Normal,
    TruncatedNormal,
}

/// A generator's words, as `u64` scalars.
struct Stream<'g> {
    algorithm: Algorithm,
    /// Least significant first.
    counter: Vec<Tensor<'g>>,
    key: Tensor<'g>,
}

impl<'g> Rng<'g> {
    /// A generator over an `i64` vector. Words beyond the algorithm's are left alone.
    pub fn new(algorithm: Algorithm, state: Variable<'g>) -> Rng<'g> {
        Rng {
            algorithm: Some(algorithm),
            state,
        }
    }

    /// A generator whose state starts with the algorithm's id, which must not change.
    pub fn tagged(state: Variable<'g>) -> Rng<'g> {
        Rng {
            algorithm: None,
            state,
        }
    }

    /// The variable that holds the words.
    pub fn state(self) -> Variable<'g> {
        self.state
    }

    /// Gives `body` the words, and then adds the `u64` scalar that it returns to the counter.
    #[track_caller]
    fn draw(
        self,
        name: &'static str,
        body: impl FnOnce(&Stream<'g>) -> Result<(Tensor<'g>, Tensor<'g>)>,
    ) -> Tensor<'g> {
        let builder = self.state.builder();
        builder.operator(name, &[], || {
            builder.seed_from_entropy(self.state)?;
            let state = self.state.read().ok()?;
            ensure!(
                state.dtype() == DType::I64 && state.rank() == 1,
                "the state must be an i64 vector, found {}",
                state.ty()
            );
            let algorithm = self.algorithm.map_or_else(|| self.read_tag(state), Ok)?;
            let first = usize::from(self.algorithm.is_none());
            let key = first + if algorithm == Algorithm::Philox { 2 } else { 1 };
            ensure!(
                Dim::from(key + 1).at_most(&state.extent(0)),
                "the state of {algorithm:?} needs {} words, found {}",
                key + 1,
                state.extent(0)
            );
            let word = |position: usize| state.picked(0, position).bitcast(DType::U64);
            let stream = Stream {
                algorithm,
                counter: (first..key).map(word).collect(),
                key: word(key),
            };
            let (result, advance) = body(&stream)?;
            let counter = builder
                .stack(&add_with_carry(&stream.counter, &[advance]), 0)
                .bitcast(DType::I64);
            self.state.assign(builder.concat(
                &[state.narrowed(0, 0, first), counter, state.slice(key, -1)],
                0,
            ));
            Ok(result)
        })
    }

    fn read_tag(self, state: Tensor<'g>) -> Result<Algorithm> {
        let id = self
            .state
            .initial()?
            .bits()
            .next()
            .ok_or_else(|| invalid!("a tagged state must not be empty"))? as i64;
        let algorithm = Algorithm::try_from(id)?;
        state.builder().assert(
            state.picked(0, 0).equal(id),
            "the algorithm of a tagged state must not change",
        );
        Ok(algorithm)
    }

    #[track_caller]
    fn sample(
        self,
        name: &'static str,
        distribution: Distribution,
        shape: Ints<'g>,
        dtype: DType,
    ) -> Tensor<'g> {
        self.draw(name, |stream| {
            if distribution == Distribution::Bits {
                expect_words(dtype)?;
            } else {
                ensure!(
                    dtype.is_float(),
                    "expected a float element type, found {dtype}"
                );
            }
            let shape = shape.extents(stream.key.builder())?;
            match stream.algorithm {
                Algorithm::Philox => philox::sample(stream, distribution, shape, dtype),
                Algorithm::ThreeFry => threefry::sample(stream, distribution, shape, dtype),
            }
        })
    }

    /// Floats in `[0, 1)`.
    #[track_caller]
    pub fn uniform(self, shape: impl Into<Ints<'g>>, dtype: DType) -> Tensor<'g> {
        self.sample("rng_uniform", Distribution::Uniform, shape.into(), dtype)
    }

    /// Standard normal floats.
    #[track_caller]
    pub fn normal(self, shape: impl Into<Ints<'g>>, dtype: DType) -> Tensor<'g> {
        self.sample("rng_normal", Distribution::Normal, shape.into(), dtype)
    }

    /// Standard normal floats, limited to two standard deviations.
    #[track_caller]
    pub fn truncated_normal(self, shape: impl Into<Ints<'g>>, dtype: DType) -> Tensor<'g> {
        self.sample(
            "rng_truncated_normal",
            Distribution::TruncatedNormal,
            shape.into(),
            dtype,
        )
    }

    /// Integers of 32 or 64 bits, over the whole range.
    #[track_caller]
    pub fn uniform_full_int(self, shape: impl Into<Ints<'g>>, dtype: DType) -> Tensor<'g> {
        self.sample(
            "rng_uniform_full_int",
            Distribution::Bits,
            shape.into(),
            dtype,
        )
    }

    /// Integers in `min..max`, which are scalars of 32 or 64 bits. Literals become `i64`.
    #[track_caller]
    pub fn uniform_int(
        self,
        shape: impl Into<Ints<'g>>,
        min: impl Into<Operand<'g>>,
        max: impl Into<Operand<'g>>,
    ) -> Tensor<'g> {
        let builder = self.state.builder();
        builder.operator("rng_uniform_int", &[], || {
            let [min, max] = builder.operands([min.into(), max.into()], Some(DType::I64))?;
            let unsigned = expect_words(min.dtype())?;
            builder.assert(
                min.expect_scalar("min")?.less(max.expect_scalar("max")?),
                "min must be less than max",
            );
            let offsets = self.uniform_full_int(shape, unsigned) % (max - min).bitcast(unsigned);
            Ok(offsets.bitcast(min.dtype()) + min)
        })
    }

    /// The number of successes in `counts` trials of chance `probabilities`. Those broadcast to the
    /// last axes of `shape`, and literals become `f64`. Only Philox draws it.
    #[track_caller]
    pub fn binomial(
        self,
        shape: impl Into<Ints<'g>>,
        counts: impl Into<Operand<'g>>,
        probabilities: impl Into<Operand<'g>>,
        dtype: DType,
    ) -> Tensor<'g> {
        let (builder, shape, parameters) = (
            self.state.builder(),
            shape.into(),
            [counts.into(), probabilities.into()],
        );
        self.draw("rng_binomial", |stream| {
            binomial::sample(
                stream,
                shape.extents(builder)?,
                builder.operands(parameters, Some(DType::F64))?,
                dtype,
            )
        })
    }

    /// Adds `256 * delta` to the counter. `delta` is an `i64` scalar that is not negative.
    #[track_caller]
    pub fn skip(self, delta: impl Into<Operand<'g>>) {
        self.draw("rng_skip", |stream| {
            let delta = stream
                .key
                .bitcast(DType::I64)
                .peer(delta)?
                .expect_scalar("delta")?;
            delta
                .builder()
                .assert(delta.greater_equal(0), "delta must not be negative");
            Ok((delta, delta.bitcast(DType::U64) * 256))
        });
    }

    /// Adds `256 * delta`, a `u64` scalar, to the counter, and gives the earlier state as three `i64` words.
    #[track_caller]
    pub fn read_and_skip(self, delta: impl Into<Operand<'g>>) -> Tensor<'g> {
        self.draw("rng_read_and_skip", |stream| {
            let delta = stream.key.peer(delta)?.expect_scalar("delta")?;
            let mut words = [&stream.counter[..], &[stream.key]].concat();
            words.resize(3, delta.zeros_like());
            Ok((
                delta.builder().stack(&words, 0).bitcast(DType::I64),
                delta * 256,
            ))
        })
    }
}

/// The unsigned type of the same size, for the integers that can be drawn.
fn expect_words(dtype: DType) -> Result<DType> {
    match dtype {
        DType::I32 | DType::U32 => Ok(DType::U32),
        DType::I64 | DType::U64 => Ok(DType::U64),
        _ => Err(invalid!("expected u32, i32, u64 or i64, found {dtype}")),
    }
}

/// Adds two numbers of unsigned words, least significant first, and wraps at the length of the first.
fn add_with_carry<'g>(number: &[Tensor<'g>], addend: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
    let mut carry: Option<Tensor<'g>> = None;
    let add = |(position, &word): (usize, &Tensor<'g>)| {
        let terms = addend
            .get(position)
            .copied()
            .into_iter()
            .chain(carry.take().map(|carry| carry.cast(word.dtype())));
        terms.fold(word, |before, term| {
            let sum = before + term;
            carry = Some(carry.map_or(sum.less(before), |carry| carry | sum.less(before)));
            sum
        })
    };
    number.iter().enumerate().map(add).collect()
}

/// The `u32` words of an unsigned integer, least significant first.
fn split_words(number: Tensor<'_>) -> Vec<Tensor<'_>> {
    if number.dtype() == DType::U32 {
        vec![number]
    } else {
        vec![
            number.cast(DType::U32),
            number.shift_right(32).cast(DType::U32),
        ]
    }
}

fn join_words<'g>(low: Tensor<'g>, high: Tensor<'g>) -> Tensor<'g> {
    high.cast(DType::U64)
        .shift_left(32)
        .bitwise_or(low.cast(DType::U64))
}

/// An unsigned integer below `2^bits`, divided by that. Exact, in `f32` for `u32` and `f64` for `u64`.
fn unit_fraction(mantissa: Tensor<'_>, bits: i32) -> Tensor<'_> {
    let (signed, float) = if mantissa.dtype() == DType::U32 {
        (DType::I32, DType::F32)
    } else {
        (DType::I64, DType::F64)
    };
    mantissa.bitcast(signed).cast(float) * 2f64.powi(-bits)
}

/// Two normals from a uniform and an angle.
fn box_muller<'g>(uniform: Tensor<'g>, angle: Tensor<'g>) -> [Tensor<'g>; 2] {
    let radius = (uniform.maximum(1e-7).log() * -2).sqrt();
    [radius * angle.sin(), radius * angle.cos()]
}

impl<'g> Stream<'g> {
    /// The numbers below `count`, in one word each if they fit.
    fn offsets(&self, count: &Dim) -> Tensor<'g> {
        let dtype = match index_dtype(count) {
            DType::I32 => DType::U32,
            _ => DType::U64,
        };
        self.key.builder().iota(count, dtype)
    }

    /// The `u32` words of the counter plus each of the unsigned `offsets`.
    fn counter_words(&self, offsets: Tensor<'g>) -> Vec<Tensor<'g>> {
        let words: Vec<Tensor<'g>> = self.counter.iter().copied().flat_map(split_words).collect();
        add_with_carry(&words, &split_words(offsets))
    }

    /// A `u64` scalar for the counter to advance by.
    fn count(&self, count: Dim) -> Tensor<'g> {
        self.key.builder().constant_as(count, DType::U64)
    }
}

impl Builder {
    /// A Philox generator with a new variable of this name, a zero counter and `seed` as its key.
    #[track_caller]
    pub fn seeded_rng(&self, name: &str, seed: u64) -> Rng<'_> {
        Rng::new(
            Algorithm::Philox,
            self.state(name, self.constant_as([0, 0, seed as i64], DType::I64)),
        )
    }

    fn own_state(&self) -> Variable<'_> {
        self.find_variable(OWN_STATE)
            .unwrap_or_else(|| self.state(OWN_STATE, self.constant_as([0, 0, 0, 1], DType::I64)))
    }

    /// Starts the graph's own generator from `seed` instead of from entropy.
    #[track_caller]
    pub fn set_seed(&self, seed: u64) {
        self.attempt("set_seed", &[], || {
            let state = self.own_state();
            ensure!(
                state.ty() == tensorlift_graph::Type::new(DType::I64, [4]),
                "the variable name `{OWN_STATE}` is in use"
            );
            self.inner.borrow_mut().graph.states[state.index()?].initial =
                Array::new(&[4], vec![0, 0, seed as i64, 0])?;
            Ok(())
        });
    }

    /// The graph's own Philox generator, in the variable `random_state`. Unless [`Builder::set_seed`]
    /// is used, each instance of the model seeds it from the system's entropy at its first draw.
    #[track_caller]
    pub fn rng(&self) -> Rng<'_> {
        Rng::new(Algorithm::Philox, self.own_state())
    }

    /// Before an entry point's first draw from the graph's own generator, seeds it if it asks for that.
    fn seed_from_entropy<'g>(&'g self, state: Variable<'g>) -> Result<()> {
        let asks = state.name() == OWN_STATE && state.initial()?.bits().nth(3) == Some(1);
        if asks && !std::mem::replace(&mut self.inner.borrow_mut().scopes[0].seeded, true) {
            // Outside all branches and loops, whose gradients run them a second time.
            self.at_level(0, || {
                let seed = || self.non_deterministic_ints(3, DType::I64).pad([0, 1], 0);
                state.assign(self.cond(state.read().picked(0, 3).to_bool(), seed, || state.read()));
            });
        }
        Ok(())
    }

    /// Integers of 32 or 64 bits from the operating system's entropy, new at each run.
    #[track_caller]
    pub fn non_deterministic_ints<'g>(
        &'g self,
        shape: impl Into<Ints<'g>>,
        dtype: DType,
    ) -> Tensor<'g> {
        self.operator("non_deterministic_ints", &[], || {
            let shape = expect_words(dtype).and_then(|_| shape.into().extents(self))?;
            Ok(self
                .primitive(Op::Entropy(shape.iter().product()), &[])
                .cast(dtype)
                .reshaped(shape))
        })
    }

    /// `f32` values in `[min, max)`. The bounds broadcast to `shape`. Without `rng`, the graph's own draws them.
    #[track_caller]
    pub fn random_uniform<'g>(
        &'g self,
        shape: impl Into<Ints<'g>>,
        min: impl Into<Operand<'g>>,
        max: impl Into<Operand<'g>>,
        rng: Option<Rng<'g>>,
    ) -> Tensor<'g> {
        self.operator("random_uniform", &[], || {
            let draws = rng.unwrap_or_else(|| self.rng()).uniform(shape, DType::F32);
            let (min, max) = (
                draws.fixed_parameter(min.into())?,
                draws.fixed_parameter(max.into())?,
            );
            Ok(min + (max - min) * draws)
        })
    }

    /// Normal `f32` values. The parameters broadcast to `shape`. Without `rng`, the graph's own draws them.
    #[track_caller]
    pub fn random_normal<'g>(
        &'g self,
        shape: impl Into<Ints<'g>>,
        mean: impl Into<Operand<'g>>,
        stddev: impl Into<Operand<'g>>,
        rng: Option<Rng<'g>>,
    ) -> Tensor<'g> {
        self.operator("random_normal", &[], || {
            let draws = rng.unwrap_or_else(|| self.rng()).normal(shape, DType::F32);
            Ok(draws.fixed_parameter(mean.into())? + draws.fixed_parameter(stddev.into())? * draws)
        })
    }
}

impl<'g> Tensor<'g> {
    /// A parameter of these draws, which gets no gradient.
    fn fixed_parameter(self, parameter: Operand<'g>) -> Result<Tensor<'g>> {
        self.peer(parameter)?
            .stop_gradient()
            .broadcast_to(self.shape())
            .ok()
    }

    /// Zeroes each element with chance `rate`, in `[0, 1)`, and scales the rest by `1 / (1 - rate)`.
    #[track_caller]
    pub fn dropout(self, rate: f64, rng: Option<Rng<'g>>) -> Tensor<'g> {
        self.operator("dropout", || {
            self.expect_float()?;
            ensure!(
                (0.0..1.0).contains(&rate),
                "the rate must lie in [0, 1), found {rate}"
            );
            let draws = rng
                .unwrap_or_else(|| self.builder().rng())
                .uniform(self.shape(), DType::F32);
            Ok(self.widened(|x| (x * (1.0 / (1.0 - rate))).select(draws.greater_equal(rate), 0)))
        })
    }
}
