//! Sizes and control flow in entry code.

use tensorlift_graph::{Array, Dim, DimFunction, Symbol};
use tensorlift_loops::{Place, Procedure, Slot, Step};
use tensorlift_runtime::{Pool, Session};

use crate::support::*;

/// Runs `steps` with `a` and `b` bound to two inputs. They leave `results` words in the scratch.
fn calculator(a: &Symbol, b: &Symbol, steps: Vec<Step>, results: usize) -> Session {
    let binds = vec![bind(a, Place::Input(0)), bind(b, Place::Input(1))];
    let steps = [
        binds,
        steps,
        vec![copy(scratch(0), Place::Output(0), results)],
    ]
    .concat();
    let inputs = vec![slot("a", &[]), slot("b", &[])];
    session(program(procedure(
        inputs,
        vec![slot("y", &[results.into()])],
        steps,
    )))
}

fn calculate(session: &mut Session, a: i64, b: i64) -> Result<Vec<i64>, tensorlift_runtime::Error> {
    run(session, &[a, b].map(Array::scalar))
}

fn repeat(counter: &Symbol, limit: impl Into<Dim>, body: Vec<Step>) -> Step {
    Step::Loop {
        counter: counter.clone(),
        limit: limit.into(),
        condition: None,
        trips: None,
        body,
    }
}

#[test]
fn dims_agree_with_their_evaluator() {
    let symbols = [number(0), number(1)];
    let [a, b] = [0, 1].map(|index| Dim::from(&symbols[index]));
    let dims = [
        a.floor_div(&b),
        a.floor_div(8),
        a.floor_div(7),
        a.minimum(&b),
        a.maximum(&b),
        DimFunction::Broadcast.apply(&a, &b),
        &a * &a * 3 - &b + 5,
        (&a * &b).maximum(1).floor_div(3) * &b,
    ];
    let numbers = [
        i64::MIN,
        -(1 << 32),
        -15,
        -8,
        -1,
        0,
        1,
        2,
        7,
        1 << 31,
        i64::MAX,
    ];
    for dim in dims {
        let mut session = calculator(&symbols[0], &symbols[1], vec![put(scratch(0), &dim)], 1);
        for pair in numbers.iter().flat_map(|&a| numbers.map(|b| [a, b])) {
            let found = calculate(&mut session, pair[0], pair[1]);
            match dim.evaluate(&|symbol| Some(pair[symbol.id() as usize])) {
                Some(expected) => assert_eq!(found, Ok(vec![expected]), "{dim} at {pair:?}"),
                None => assert_fails(found, "layer: a size overflows"),
            }
        }
    }
}

#[test]
fn a_branch_shares_nothing_with_later_steps() {
    let (a, b) = (number(0), number(1));
    let square = Dim::from(&b) * &b;
    let steps = vec![
        Step::If {
            condition: Place::Input(0),
            then: vec![put(scratch(0), &square + 1)],
            otherwise: vec![
                put(scratch(0), -1),
                Step::Assign(vec![(b.clone(), Dim::from(&b) + 1)]),
            ],
        },
        put(scratch(8), square),
    ];
    let mut session = calculator(&a, &b, steps, 2);
    assert_eq!(calculate(&mut session, 1, 3), Ok(vec![10, 9]));
    assert_eq!(calculate(&mut session, 0, 4), Ok(vec![-1, 25]));
}

#[test]
fn loops_see_what_they_assign() {
    let [a, b, outer, inner] = [0, 1, 2, 3].map(number);
    let sum = Dim::from(&a) + &b;
    let fibonacci = Step::Assign(vec![(a.clone(), (&b).into()), (b.clone(), sum.clone())]);
    let steps = vec![
        put(scratch(0), &sum),
        repeat(
            &outer,
            4,
            vec![
                put(scratch(Dim::from(&outer) * 8 + 8), &sum),
                repeat(&inner, &outer, vec![fibonacci]),
            ],
        ),
        put(scratch(40), &sum),
    ];
    let mut session = calculator(&a, &b, steps, 6);
    assert_eq!(calculate(&mut session, 1, 1), Ok(vec![2, 2, 2, 3, 8, 34]));
}

#[test]
fn a_loop_stops_at_its_condition_or_limit() {
    let [limit, stop, counter, trips] = [0, 1, 2, 3].map(number);
    let steps = vec![
        put(scratch(8), &stop),
        Step::Loop {
            body: vec![put(scratch(8), Dim::from(&stop) - &counter - 1)],
            counter,
            limit: (&limit).into(),
            condition: Some(scratch(8)),
            trips: Some(trips.clone()),
        },
        put(scratch(0), &trips),
    ];
    let mut session = calculator(&limit, &stop, steps, 1);
    for (limit, stop, trips) in [(5, 3, 3), (2, 3, 2), (5, 0, 0), (-1, 3, 0)] {
        assert_eq!(calculate(&mut session, limit, stop), Ok(vec![trips]));
    }
}

#[test]
fn a_growing_block_keeps_its_contents() {
    let (count, counter) = (number(0), number(1));
    let done = Dim::from(&counter);
    let body = vec![
        reserve(0, &done * 8 + 8, &done * 8),
        affine(Place::Heap(0), Place::Heap(0), &done, 1, 1),
    ];
    let first = vec![reserve(0, 8.into(), 0), put(Place::Heap(0), 0)];
    let rest = vec![
        bind(&count, Place::Input(0)),
        repeat(&counter, &count, body),
        reserve(1, (&count).into(), 0),
    ];
    let output = Slot {
        heap_block: Some(0),
        ..slot("y", &[1.into()])
    };
    let mut session = session(program(Procedure {
        heap_blocks: 2,
        ..procedure(
            vec![slot("count", &[])],
            vec![output],
            [first, rest].concat(),
        )
    }));
    assert_eq!(run_scalar(&mut session, 100), Ok(vec![99]));
}

#[test]
fn a_failed_allocation_names_its_node() {
    let bytes = number(0);
    let steps = vec![
        bind(&bytes, Place::Input(0)),
        reserve(0, (&bytes).into(), 0),
        put(Place::Output(0), 7),
    ];
    let mut session = session(program(Procedure {
        heap_blocks: 1,
        ..procedure(vec![slot("bytes", &[])], vec![slot("y", &[])], steps)
    }));
    for bytes in [1 << 60, i64::MAX] {
        let message = "layer: cannot allocate memory for a size that depends on data";
        assert_fails(run_scalar(&mut session, bytes), message);
    }
    assert_eq!(run_scalar(&mut session, 64), Ok(vec![7]));
}

#[test]
fn thousands_of_steps_run_on_a_small_stack() {
    const STEPS: i64 = 5000;
    let n = Dim::from(&extent(0, "n"));
    let mut procedure = scaling(n.clone(), 0);
    let add = |step: i64| affine(Place::Output(0), Place::Output(0), &n, 1, &n * step);
    procedure.steps.extend((0..STEPS).map(add));
    let model = build(program(procedure)).jit().unwrap();
    let mut session = model.session_with(Pool::new(1)).unwrap();
    let thread = std::thread::Builder::new().stack_size(32 << 10);
    let thread = thread.spawn(move || run(&mut session, &[vector(&[0, 1])]));
    let sum = STEPS * (STEPS - 1);
    assert_eq!(thread.unwrap().join().unwrap(), Ok(vec![sum, sum + 3]));
}
