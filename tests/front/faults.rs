//! What a call that fails, or any call, leaves behind in its host.

use tensorlift::builder::Builder;
use tensorlift::runtime::{Error, abi::Fault};
use tensorlift::{Array, DType, Input, Model, Pool, Session};

/// Counts its calls before anything can fail, and can fail in each way.
fn model() -> Model {
    let g = Builder::new();
    let [x, y] = [("x", "n"), ("y", "m")].map(|(name, extent)| g.input(name, DType::I32, extent));
    let [index, side] = ["index", "side"].map(|name| g.input(name, DType::I32, ()));
    let calls = g.state("calls", 0);
    calls.assign(calls + 1);
    let quotients = x.add_strict(y) / y;
    let picked = quotients.gather(index, 0);
    g.output("picked", picked);
    g.output("cube", g.fill((side, side, side), picked));
    tensorlift::compile(g.finish().unwrap(), &Default::default()).unwrap()
}

fn call(session: &mut Session, y: &[i32], index: i32, side: i32) -> Result<Vec<Array>, Error> {
    let vector = |values: &[i32]| Array::new(&[values.len()], values.to_vec()).unwrap();
    let inputs = [
        vector(&[10, 20]),
        vector(y),
        Array::scalar(index),
        Array::scalar(side),
    ];
    session.run(&inputs.each_ref().map(Input::from))
}

#[test]
fn each_fault_names_its_node_and_leaves_a_usable_model_on_a_small_stack() {
    let cases = [
        (&[1, 5][..], 2, 1, Fault::Check, ["gather", "out of range"]),
        (&[1, 0], 0, 1, Fault::Check, ["div", "division by zero"]),
        (&[1, 5, 7], 0, 1, Fault::Shape, ["add_strict", "shape"]),
        (&[1, 5], 0, 1 << 30, Fault::Overflow, ["fill", "overflows"]),
        (&[1, 5], 0, 1 << 19, Fault::Allocation, ["fill", "alloc"]),
    ];
    let mut session = model().session_with(Pool::new(2)).unwrap();
    let try_all = move || {
        for (good_calls, (y, index, side, kind, words)) in (0..).zip(cases) {
            let error = call(&mut session, y, index, side).unwrap_err();
            assert!(
                matches!(error, Error::Fault { fault, .. } if fault == kind),
                "{error:?}"
            );
            let message = error.to_string();
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
            assert_eq!(
                session.state("calls").unwrap(),
                Array::scalar::<i32>(good_calls)
            );
            let outputs = call(&mut session, &[1, 5], 1, 2).unwrap();
            assert_eq!(outputs[1], Array::new(&[2; 3], vec![5; 8]).unwrap());
        }
    };
    let thread = std::thread::Builder::new().stack_size(64 << 10);
    thread.spawn(try_all).unwrap().join().unwrap();
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_call_leaves_the_floating_point_mode_as_it_was() {
    use crate::sandbox::{example_model, stored};

    const DEFAULT: u32 = 0x1f80;
    /// Rounds toward zero, and flushes subnormal inputs and results.
    const UNUSUAL: u32 = DEFAULT | 0xe040;
    /// These record past exceptions, and are no part of the mode.
    const FLAGS: u32 = 0x3f;
    let model = tensorlift::compile(example_model(), &Default::default()).unwrap();
    let (mut session, data) = (model.session_with(Pool::new(2)).unwrap(), stored());
    let inputs: Vec<Input<'_>> = data.inputs.iter().map(Input::from).collect();
    for mode in [UNUSUAL, DEFAULT] {
        let mut found = 0_u32;
        // SAFETY: Rust does no floating-point arithmetic before the default mode is back.
        let outputs = unsafe {
            std::arch::asm!("ldmxcsr [{}]", in(reg) &mode);
            let outputs = session.run(&inputs);
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut found, in(reg) &DEFAULT);
            outputs
        };
        assert_eq!((outputs.err(), found & !FLAGS), (None, mode));
    }
}
