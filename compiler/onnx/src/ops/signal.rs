//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use super::prelude::*;

pub const ROWS: &[Import] = &[
    Import::since(17, "DFT", |node| dft(node, node.attr_or("axis", 1)?)),
    Import::since(20, "DFT", |node| {
        dft(node, node.known_integer(2)?.unwrap_or(-2))
    })
    .limited(KNOWN_AXES),
    Import::since(17, "STFT", stft),
    Import::since(17, "HannWindow", |node| cosine_window(node, &[0.5, -0.5])),
    Import::since(17, "BlackmanWindow", |node| {
        cosine_window(node, &[0.42, -0.5, 0.08])
    }),
    Import::since(17, "HammingWindow", |node| {
        cosine_window(node, &[25.0 / 46.0, -21.0 / 46.0])
    }),
    Import::since(29, "HammingWindow", |node| {
        cosine_window(
            node,
            &[node.attr_or("alpha", 0.54)?, -node.attr_or("beta", 0.46)?],
        )
    }),
    Import::since(17, "MelWeightMatrix", mel_weights),
];

/// A transform of up to this length is one matrix product.
const MAX_DIRECT: usize = 64;

/// The real part, and the imaginary part unless it is zero.
#[derive(Clone, Copy)]
struct Complex<'g>(Tensor<'g>, Option<Tensor<'g>>);

impl<'g> Complex<'g> {
    /// Reads a last axis of extent 1 or 2.
    fn of(x: Tensor<'g>) -> Result<Self> {
        let (parts, last) = (x.dim(-1), x.axis(-1)?);
        x.builder().require(
            (&parts - 1).minimum(-&parts + 2),
            "the last axis must have the extent 1 or 2",
        );
        let imaginary =
            (parts != 1).then(|| x.wide().pad_axis(last, 0, -parts + 2, 0).gather(1, -1));
        Ok(Complex(x.wide().gather(0, -1).ok()?, imaginary))
    }

    fn stacked(self) -> Tensor<'g> {
        self.0.stack(self.1.unwrap_or(self.0.zeros_like()), -1)
    }

    fn map(self, function: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Self {
        Complex(function(self.0), self.1.map(function))
    }

    fn conjugate(self) -> Self {
        Complex(self.0, self.1.map(Tensor::neg))
    }

    /// Multiplies through `product` by the `[rows, columns]` matrix of `exp(-2πi * row * column / period)`.
    fn times_roots(
        self,
        [rows, columns, period]: [&Dim; 3],
        product: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) -> Self {
        let (builder, period) = (self.0.builder(), period.maximum(1));
        let phases =
            (positions_along(builder, rows, 0, 2) * builder.iota(columns, DType::I64)) % &period;
        let angles = builder.iota(&period, DType::F64) * -TAU / period;
        let [cosines, sines] = [angles.cos(), angles.sin()]
            .map(|table| table.cast(self.0.dtype()).gathered(0, &[phases]));
        let (real, imaginary) = (product(self.0, cosines), product(self.0, sines));
        match self.1 {
            Some(part) => Complex(
                real - product(part, sines),
                Some(imaginary + product(part, cosines)),
            ),
            None => Complex(real, Some(imaginary)),
        }
    }

    /// The first `bins` bins of the transform along the last axis.
    fn transform(self, bins: &Dim) -> Self {
        let (length, last) = (self.0.dim(-1), self.0.rank().saturating_sub(1));
        let known = length
            .as_usize()
            .filter(|&length| length > MAX_DIRECT && last + 2 < MAX_RANK)
            .unwrap_or(0);
        let Some(outer) = (2..=known.isqrt()).rfind(|factor| known % factor == 0) else {
            return self.times_roots([&length, bins, &length], Tensor::matmul);
        };
        // Cooley and Tukey's split into two shorter transforms, with a rotation between them.
        let shape = [outer, known / outer].map(Dim::from);
        let flip = |x: Tensor<'g>| x.move_axis(-1, -2);
        let columns = self
            .map(|x| flip(x.regrouped(last..last + 1, &shape)))
            .transform(&shape[0]);
        let rows = columns
            .times_roots([&shape[1], &shape[0], &length], Tensor::mul)
            .map(flip)
            .transform(&shape[1]);
        rows.map(|x| flip(x).merged(last..last + 2).narrow(-1, 0, bins))
    }

    /// Cuts the last axis, or pads it with zeros.
    fn with_length(self, length: &Dim) -> Self {
        self.map(|x| {
            x.pad_or_crop(
                &[Padding {
                    before: Dim::ZERO,
                    after: length - x.dim(-1),
                }],
                0,
            )
        })
    }
}

fn bin_count(length: &Dim, one_sided: bool) -> Dim {
    if one_sided {
        length.floor_div(2) + 1
    } else {
        length.clone()
    }
}

fn count_at(node: &Node<'_>, position: usize, name: &str) -> Result<Option<Dim>> {
    Ok(node
        .scalar(position)?
        .map(|count| count.bind(name, 1, MAX_EXTENT)))
}

fn dft<'g>(node: &Node<'g>, axis: i64) -> Result<Outputs<'g>> {
    let (x, inverse, one_sided) = (
        node.input(0)?,
        node.attr_or("inverse", false)?,
        node.attr_or("onesided", false)?,
    );
    let axis = x.axis(axis)? as i64;
    let signal = Complex::of(x)?.map(|part| part.move_axis(axis, -1));
    let natural = if inverse && one_sided {
        (x.dim(axis) - 1) * 2
    } else {
        x.dim(axis)
    };
    let length = count_at(node, 1, "length")?.unwrap_or(natural);
    let bins = bin_count(&length, one_sided);
    let backward = |spectrum: Complex<'g>| {
        spectrum
            .with_length(&length)
            .conjugate()
            .transform(&length)
            .conjugate()
            .map(|part| part / &length)
    };
    let result = match (inverse, one_sided) {
        (false, _) => signal.with_length(&length).transform(&bins).stacked(),
        (true, false) => backward(signal).stacked(),
        (true, true) => {
            // Each bin also stands for its mirror image, unless it is its own.
            let bin = node.builder().iota(&bins, DType::I64);
            let mirrored = bin.greater(0) & (bin * 2).less(&length);
            backward(
                signal
                    .with_length(&bins)
                    .map(|part| (part * 2).select(mirrored, part)),
            )
            .0
            .expand_dims(-1)
        }
    };
    Ok(result.move_axis(-2, axis).cast(x.dtype()).into())
}

fn stft<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, x, window) = (node.builder(), node.input(0)?, node.optional(2)?);
    // PyTorch leaves out the last axis of a real signal.
    let signal = Complex::of(if x.rank() == 2 { x.expand_dims(2) } else { x })?;
    let [_, samples] = signal.0.expect_shape("the signal without its last axis")?;
    let step = count_at(node, 1, "step")?.ok_or_else(|| invalid!("the frame step is missing"))?;
    let stated = count_at(node, 3, "length")?;
    let length = window.map_or(stated.clone().unwrap_or(samples.clone()), |window| {
        window.dim(0)
    });
    builder.require_equal(
        stated.as_ref().unwrap_or(&length),
        &length,
        "the window must be as long as a frame",
    );
    builder.require(&samples - &length, "the signal is shorter than a frame");
    let starts = positions_along(builder, &((samples - &length).floor_div(&step) + 1), 0, 2) * step;
    let frames = signal.map(|part| part.gathered(1, &[starts + builder.iota(&length, DType::I64)]));
    let frames = window.map_or(frames, |window| frames.map(|part| part * window.wide()));
    Ok(frames
        .transform(&bin_count(&length, node.attr_or("onesided", true)?))
        .stacked()
        .cast(x.dtype())
        .into())
}

/// A sum of cosines of rising multiples of the angle.
fn cosine_window<'g>(node: &Node<'g>, weights: &[f64]) -> Result<Outputs<'g>> {
    let (builder, length) = (node.builder(), node.input(0)?.bind("length", 0, MAX_EXTENT));
    let period = &length - i64::from(!node.attr_or("periodic", true)?);
    let angles = builder.iota(length, DType::F64) * TAU / period.maximum(1);
    let terms: Vec<Tensor> = weights
        .iter()
        .enumerate()
        .map(|(multiple, &weight)| (angles * multiple).cos() * weight)
        .collect();
    Ok(builder
        .add_n(&terms)
        .cast(node.dtype_attr("output_datatype", DType::F32)?)
        .into())
}

fn mel_weights<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, [filters, length, rate, lowest, highest]) = (node.builder(), node.inputs()?);
    let (filters, length) = (
        filters.bind("filters", 0, MAX_EXTENT),
        length.bind("length", 0, MAX_EXTENT),
    );
    // The mel scale's constant factor cancels out.
    let [low, high] = [lowest, highest].map(|hertz| (hertz.as_scalar().to_f64() / 700).log1p());
    let pitches = builder.iota(&filters + 2, DType::F64) * ((high - low) / (&filters + 2)) + low;
    let edges = (pitches.expm1() * 700 * (&length + 1) / rate.as_scalar().to_f64()).floor();
    let [left, centre, right] = [0, 1, 2].map(|offset| edges.narrow(0, offset, &filters));
    let bins = builder
        .iota(bin_count(&length, true), DType::F64)
        .expand_dims(1);
    let slopes = (bins - left)
        .div_no_nan(centre - left)
        .select(bins.less(centre), (right - bins).div_no_nan(right - centre));
    let weights = slopes.relu().select(bins.not_equal(centre), 1);
    Ok(weights
        .cast(node.dtype_attr("output_datatype", DType::F32)?)
        .into())
}
