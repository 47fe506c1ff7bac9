//! Symbolic arithmetic against the same arithmetic on numbers.

use proptest::prelude::*;
use tensorlift_graph::{Dim, DimFunction, Graph, MAX_EXTENT, Symbol};

#[derive(Clone, Debug)]
enum Expression {
    Number(i64),
    Symbol(usize),
    Binary(Operator, Box<Expression>, Box<Expression>),
}

#[derive(Clone, Copy, Debug)]
enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    Mod,
    Min,
    Max,
    Broadcast,
}

/// Two extents, a positive number, a signed one, and an index below the first extent.
fn symbols() -> Vec<Symbol> {
    let mut graph = Graph::default();
    let n = graph.extent_symbol("n");
    graph.extent_symbol("m");
    graph.symbol("p", 1, 6.into());
    graph.symbol("s", -5, 5.into());
    graph.symbol("i", 0, Dim::from(&n) - 1);
    graph.symbols().to_vec()
}

impl Expression {
    fn symbolic(&self, symbols: &[Dim]) -> Dim {
        let (operator, a, b) = match self {
            Expression::Number(number) => return (*number).into(),
            Expression::Symbol(id) => return symbols[*id].clone(),
            Expression::Binary(operator, a, b) => {
                (operator, a.symbolic(symbols), b.symbolic(symbols))
            }
        };
        match operator {
            Operator::Add => a + b,
            Operator::Sub => a - b,
            Operator::Mul => a * b,
            Operator::Div => a.floor_div(b),
            Operator::Mod => a.modulo(b),
            Operator::Min => a.minimum(b),
            Operator::Max => a.maximum(b),
            Operator::Broadcast => a.broadcast(b),
        }
    }

    /// An estimate from above of the coefficients, which `Dim` needs to fit `i64`.
    fn weight(&self) -> u64 {
        match self {
            Expression::Number(number) => number.unsigned_abs().max(1),
            Expression::Symbol(_) => 1,
            Expression::Binary(Operator::Mul | Operator::Mod, a, b) => {
                a.weight().saturating_mul(b.weight())
            }
            Expression::Binary(_, a, b) => a.weight().saturating_add(b.weight()),
        }
    }

    /// `None` outside what `Dim` promises: overflow, a divisor below 1, extents that do not broadcast.
    fn direct(&self, values: &[i64]) -> Option<i64> {
        let (operator, a, b) = match self {
            Expression::Number(number) => return Some(*number),
            Expression::Symbol(id) => return Some(values[*id]),
            Expression::Binary(operator, a, b) => (operator, a.direct(values)?, b.direct(values)?),
        };
        match operator {
            Operator::Add => a.checked_add(b),
            Operator::Sub => a.checked_sub(b),
            Operator::Mul => a.checked_mul(b),
            Operator::Div => (b > 0).then(|| a.div_euclid(b)),
            Operator::Mod => (b > 0).then(|| a.rem_euclid(b)),
            Operator::Min => Some(a.min(b)),
            Operator::Max => Some(a.max(b)),
            Operator::Broadcast if a < 0 || b < 0 => None,
            Operator::Broadcast if a == 1 => Some(b),
            Operator::Broadcast => (b == 1 || a == b).then_some(a),
        }
    }
}

fn expressions() -> impl Strategy<Value = Expression> {
    use Operator::*;
    let leaf = prop_oneof![
        8 => (-3_i64..9).prop_map(Expression::Number),
        1 => prop::sample::select(vec![64, 1 << 20, MAX_EXTENT, 1 << 39]).prop_map(Expression::Number),
        12 => (0_usize..5).prop_map(Expression::Symbol),
    ];
    leaf.prop_recursive(4, 16, 2, |inner| {
        let operators = vec![Add, Add, Sub, Mul, Div, Div, Mod, Min, Max, Broadcast];
        (prop::sample::select(operators), inner.clone(), inner)
            .prop_map(|(operator, a, b)| Expression::Binary(operator, a.into(), b.into()))
    })
    .prop_filter("a coefficient wraps", |expression| {
        expression.weight() < 1 << 62
    })
}

fn assignments() -> impl Strategy<Value = Vec<[i64; 5]>> {
    let extent = |least: i64| prop_oneof![6 => least..4, 3 => 4_i64..70, 1 => Just(MAX_EXTENT)];
    let one = (extent(1), extent(0), 1_i64..=6, -5_i64..=5, 0_i64..70)
        .prop_map(|(n, m, p, s, i)| [n, m, p, s, i.min(n - 1)]);
    prop::collection::vec(one, 12)
}

fn dims() -> Vec<Dim> {
    symbols().iter().map(Dim::from).collect()
}

fn evaluate(dim: &Dim, values: &[i64]) -> Option<i64> {
    dim.evaluate(&|symbol| Some(values[symbol.id() as usize]))
}

proptest! {
    #![proptest_config(crate::config(1500))]

    #[test]
    fn simplification_and_bounds_keep_the_value(expression in expressions(), cases in assignments()) {
        let dim = expression.symbolic(&dims());
        let (low, high) = dim.bounds();
        for values in cases {
            if let (Some(expected), Some(found)) = (expression.direct(&values), evaluate(&dim, &values)) {
                prop_assert_eq!(found, expected, "{} at {:?}", dim, values);
                prop_assert!(low <= found && found <= high, "{} at {:?}", dim, values);
            }
        }
    }

    #[test]
    fn proofs_hold(a in expressions(), b in expressions(), cases in assignments()) {
        let (left, right) = (a.symbolic(&dims()), b.symbolic(&dims()));
        let proofs = (left.is_nonnegative(), left.at_most(&right), left.is_below(&right));
        for values in cases {
            if let (Some(a), Some(b)) = (a.direct(&values), b.direct(&values)) {
                let sound = (!proofs.0 || a >= 0) && (!proofs.1 || a <= b) && (!proofs.2 || (0..b).contains(&a));
                prop_assert!(sound, "{:?} of {} and {} at {:?}", proofs, left, right, values);
            }
        }
    }

    #[test]
    fn substitution_is_evaluation(outer in expressions(), inner in expressions(), cases in assignments()) {
        prop_assume!(outer.weight().saturating_mul(inner.weight()) < 1 << 62);
        let replacement = inner.symbolic(&dims());
        let dim = outer.symbolic(&dims()).with(&symbols()[1], &replacement);
        for values in cases {
            let Some(m) = inner.direct(&values).filter(|m| (0..=MAX_EXTENT).contains(m)) else { continue };
            let expected = outer.direct(&[values[0], m, values[2], values[3], values[4]]);
            if let (Some(expected), Some(found)) = (expected, evaluate(&dim, &values)) {
                prop_assert_eq!(found, expected, "{} at {:?}", dim, values);
            }
        }
    }

    #[test]
    fn printed_dims_parse_back(expression in expressions()) {
        let dim = expression.symbolic(&dims());
        let text = format!(
            "symbol n\nsymbol m\nsymbol p in 1..=6\nsymbol s in -5..=5\nsymbol i in 0..=n - 1
             v0: f32[n, m, p, s, i] = input x
             v1: i64[] = dims [{dim}]
             output v1"
        );
        let graph: Graph = text.parse().unwrap();
        prop_assert_eq!(graph[graph.entries[0].body.results[0]].op.dims(), [&dim]);
    }
}

#[test]
fn common_shape_arithmetic_simplifies() {
    let [n, m, _, _, i] = &dims()[..] else {
        unreachable!()
    };
    assert_eq!((n * m * 768).floor_div(m * 12), n * 64);
    assert_eq!((n * 4 + 3).floor_div(4), *n);
    assert_eq!(n.floor_div(2).floor_div(3), n.floor_div(6));
    assert_eq!((m * n + i).floor_div(n), *m);
    assert_eq!(i.minimum(n), *i);
    assert_eq!(n.minimum(i64::MAX), *n);
    assert_eq!(n.broadcast(m).broadcast(n), m.broadcast(n));
    assert!(n.modulo(8).is_below(&8.into()));
    assert!(n.at_most(&n.round_up(16)));
    assert!(!n.at_most(m));
}

#[test]
fn limits_of_i64_prove_nothing_false() {
    let mut graph = Graph::default();
    let any = Dim::from(&graph.symbol("any", i64::MIN, i64::MAX.into()));
    let n = Dim::from(&graph.extent_symbol("n"));
    let square = &n * &n;
    let huge = [
        i64::MIN,
        -i64::MAX,
        -(1 << 62),
        1 << 62,
        i64::MAX - 1,
        i64::MAX,
    ]
    .map(Dim::from);
    let all: Vec<Dim> = (huge.iter().cloned())
        .chain([
            any.clone(),
            any.floor_div(2),
            n.clone(),
            -&n,
            &huge[5] - &n,
            &huge[0] + &n,
        ])
        .chain([
            &n * (1_i64 << 62),
            &n * -(1_i64 << 62),
            &square * &n,
            &square * 4 - &square * &n,
        ])
        .collect();
    for values in [[i64::MIN, 0], [i64::MAX, 1], [-1, 1000], [0, 0], [7, 2]] {
        for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            let (Some(x), Some(y)) = (evaluate(a, &values), evaluate(b, &values)) else {
                continue;
            };
            assert!(!a.at_most(b) || x <= y, "{a} <= {b} at {values:?}");
            assert!(
                !a.is_below(b) || (0..y).contains(&x),
                "{a} below {b} at {values:?}"
            );
            for function in [DimFunction::Min, DimFunction::Max] {
                let found = evaluate(&function.apply(a, b), &values);
                assert_eq!(
                    found,
                    Some(function.evaluate(x, y)),
                    "{function:?} of {a} and {b}"
                );
            }
        }
    }
}
