//! Activation functions.

use std::f64::consts::FRAC_1_SQRT_2;

use super::elementwise::in_floats;
use super::prelude::*;

/// A function with up to two parameters. Recurrent operators name these too.
#[derive(Clone, Copy)]
pub struct Activation {
    pub name: &'static str,
    /// The name and the default of each parameter.
    pub parameters: &'static [(&'static str, f32)],
    formula: for<'g> fn(Tensor<'g>, f64, f64) -> Tensor<'g>,
}

impl Activation {
    const fn new(
        name: &'static str,
        parameters: &'static [(&'static str, f32)],
        formula: for<'g> fn(Tensor<'g>, f64, f64) -> Tensor<'g>,
    ) -> Self {
        Activation {
            name,
            parameters,
            formula,
        }
    }

    pub fn apply<'g>(&self, x: Tensor<'g>, [first, second]: [f64; 2]) -> Tensor<'g> {
        x.widened(|x| (self.formula)(x, first, second))
    }

    /// Imports a node whose attributes are the parameters.
    fn import<'g>(&self, node: &Node<'g>) -> Result<Outputs<'g>> {
        let mut values = [0.0; 2];
        for (value, &(name, default)) in values.iter_mut().zip(self.parameters) {
            *value = node.attr_or(name, f64::from(default))?;
        }
        Ok(self.apply(node.input(0)?, values).into())
    }
}

const RELU: Activation = Activation::new("Relu", &[], |x, _, _| x.relu());
const SIGMOID: Activation = Activation::new("Sigmoid", &[], |x, _, _| x.sigmoid());
const SOFTPLUS: Activation = Activation::new("Softplus", &[], |x, _, _| x.softplus());
const SOFTSIGN: Activation = Activation::new("Softsign", &[], |x, _, _| x / (x.abs() + 1));
const ELU: Activation = Activation::new("Elu", &[("alpha", 1.0)], |x, alpha, _| x.elu_with(alpha));
const CELU: Activation = Activation::new("Celu", &[("alpha", 1.0)], |x, alpha, _| {
    ((x / alpha).expm1() * alpha).select(x.less(0), x)
});
const SELU: Activation = Activation::new(
    "Selu",
    &[("alpha", 1.673_263_2), ("gamma", 1.050_701)],
    |x, alpha, gamma| x.elu_with(alpha) * gamma,
);
const LEAKY_RELU: Activation = Activation::new("LeakyRelu", &[("alpha", 0.01)], |x, alpha, _| {
    x.leaky_relu(alpha)
});
const THRESHOLDED_RELU: Activation =
    Activation::new("ThresholdedRelu", &[("alpha", 1.0)], |x, alpha, _| {
        x.select(x.greater(alpha), 0)
    });
const HARD_SIGMOID: Activation = Activation::new(
    "HardSigmoid",
    &[("alpha", 0.2), ("beta", 0.5)],
    hard_sigmoid,
);

/// The functions that the gates of a recurrent operator may use.
pub const GATE_FUNCTIONS: &[Activation] = &[
    RELU,
    SIGMOID,
    SOFTPLUS,
    SOFTSIGN,
    ELU,
    LEAKY_RELU,
    THRESHOLDED_RELU,
    HARD_SIGMOID,
    Activation::new("Tanh", &[], |x, _, _| x.tanh()),
    Activation::new(
        "Affine",
        &[("alpha", 1.0), ("beta", 0.0)],
        |x, alpha, beta| x * alpha + beta,
    ),
    Activation::new(
        "ScaledTanh",
        &[("alpha", 1.0), ("beta", 1.0)],
        |x, alpha, beta| (x * beta).tanh() * alpha,
    ),
];

pub const ROWS: &[Import] = &[
    Import::since(1, "Relu", |node| Ok(node.input(0)?.relu().into())),
    Import::since(1, "Sigmoid", |node| SIGMOID.import(node)),
    Import::since(1, "Softplus", |node| SOFTPLUS.import(node)),
    Import::since(1, "Softsign", |node| SOFTSIGN.import(node)),
    Import::since(1, "Elu", |node| ELU.import(node)),
    Import::since(12, "Celu", |node| CELU.import(node)),
    Import::since(6, "Selu", |node| SELU.import(node)),
    Import::since(1, "LeakyRelu", |node| LEAKY_RELU.import(node)),
    Import::since(1, "ThresholdedRelu", |node| THRESHOLDED_RELU.import(node)),
    Import::since(1, "HardSigmoid", |node| HARD_SIGMOID.import(node)),
    Import::since(14, "HardSwish", |node| {
        unary(node, |x| x.widened(|x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5)))
    }),
    Import::since(18, "Mish", |node| unary(node, Tensor::mish)),
    Import::since(7, "PRelu", prelu),
    Import::since(9, "Shrink", shrink),
    Import::since(20, "Gelu", |node| Ok(gelu(node, node.input(0)?)?.into())),
    Import::since(24, "Swish", |node| Ok(swish(node, node.input(0)?)?.into())),
    Import::since(29, "GeGLU", |node| gated(node, gelu)),
    Import::since(28, "SwiGLU", |node| gated(node, swish)),
];

fn hard_sigmoid(x: Tensor<'_>, alpha: f64, beta: f64) -> Tensor<'_> {
    (x * alpha + beta).maximum(0).minimum(1)
}

fn prelu<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let [x, slope] = node.inputs()?;
    Ok((x * slope.broadcast_to(x.shape()))
        .select(x.less(0), x)
        .into())
}

fn shrink<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (bias, threshold) = (node.attr_or("bias", 0.0)?, node.attr_or("lambd", 0.5)?);
    Ok(in_floats(node.input(0)?, |x| {
        (x + bias).select(
            x.less(-threshold),
            (x - bias).select(x.greater(threshold), 0),
        )
    })
    .into())
}

/// The Gaussian error linear unit in its exact form.
pub fn exact_gelu(x: Tensor<'_>) -> Tensor<'_> {
    x.widened(|x| x * ((x * FRAC_1_SQRT_2).erf() * 0.5 + 0.5))
}

fn gelu<'g>(node: &Node<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let approximate = node.choice("approximate", &[("none", false), ("tanh", true)])?;
    Ok(if approximate { x.gelu() } else { exact_gelu(x) })
}

fn swish<'g>(node: &Node<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    Ok(x.swish_with(node.attr_or("alpha", 1.0)?))
}

fn gated<'g>(
    node: &Node<'g>,
    function: fn(&Node<'g>, Tensor<'g>) -> Result<Tensor<'g>>,
) -> Result<Outputs<'g>> {
    let [gate, linear] = node.inputs()?;
    Ok(function(node, gate.wide())?
        .mul_strict(linear.wide())
        .cast(gate.dtype())
        .into())
}
