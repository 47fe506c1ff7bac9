//! States that persist across calls.

use tensorlift_codegen::native_target;
use tensorlift_graph::Array;
use tensorlift_runtime::Session;

use crate::support::*;

fn adder() -> Session {
    let mut session = session(everything(native_target()));
    session.select("add").unwrap();
    session
}

#[test]
fn states_persist_and_a_failed_call_keeps_them() {
    let mut session = adder();
    assert_eq!(run_scalar(&mut session, 5), Ok(vec![15]));
    assert_fails(
        run_scalar(&mut session, 256),
        "node `add`: the amount is zero",
    );
    assert_eq!(run_scalar(&mut session, 1), Ok(vec![16]));
    let other = session.model().session().unwrap();
    assert_eq!(other.state("total"), Ok(Array::scalar(10_i64)));
}

#[test]
fn states_are_read_written_and_reset() {
    let mut session = adder();
    session.set_state("total", &Array::scalar(-4_i64)).unwrap();
    session.set_state("spare", &vector(&[1, 2, 3])).unwrap();
    assert_eq!(run_scalar(&mut session, 1), Ok(vec![-3]));
    assert_eq!(session.state("spare"), Ok(vector(&[1, 2, 3])));
    assert_fails(
        session.set_state("spare", &vector(&[1])),
        "state `spare` must be i64[3], but is i64[1]",
    );
    assert_fails(
        session.state("sum"),
        "no state is called `sum`; the model has `total`, `spare`",
    );
    session.reset_states();
    assert_eq!(session.state("total"), Ok(Array::scalar(10_i64)));
    assert_eq!(session.state("spare"), Ok(vector(&[0; 3])));
}

#[test]
fn only_a_snapshot_of_the_same_states_is_restored() {
    let mut session = adder();
    run_scalar(&mut session, 5).unwrap();
    let saved = session.snapshot().to_vec();
    run_scalar(&mut session, 5).unwrap();

    let mut newer = saved.clone();
    newer[8] = 2;
    let mut renamed = everything(native_target());
    renamed.states[1].state.port.name = "other".into();
    let renamed = crate::support::session(renamed);
    for (snapshot, message) in [
        (&[][..], "this is not a saved state"),
        (&saved[1..], "this is not a saved state"),
        (&saved[..100], "the saved state must be 192 bytes long"),
        (
            &newer,
            "the saved state has format version 2, and this runtime reads version 1",
        ),
        (
            renamed.snapshot(),
            "the saved state is of a model whose states have other names or types",
        ),
    ] {
        assert_fails(session.restore(snapshot), message);
    }
    assert_eq!(session.state("total"), Ok(Array::scalar(20_i64)));
    session.restore(&saved).unwrap();
    assert_eq!(run_scalar(&mut session, 1), Ok(vec![16]));
}
