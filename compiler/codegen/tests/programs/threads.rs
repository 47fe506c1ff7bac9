//! Models on several threads.

use tensorlift_runtime::Pool;

use crate::support::*;

#[test]
fn only_work_that_pays_is_offered_to_threads() {
    let model = build(any_scaling(0)).jit().unwrap();
    let mut session = model.session_with(Pool::new(4)).unwrap();
    for (count, threads) in [(100, 1), (200, 2), (100_000, 4)] {
        session.start_profile();
        run(&mut session, &[vector(&vec![1; count])]).unwrap();
        assert_eq!(session.finish_profile()[0].threads, threads);
    }
}

#[test]
fn callers_share_a_model_and_a_pool() {
    let model = build(any_scaling(1)).jit().unwrap();
    for pool in [1, 2, 3, 8].map(Pool::new) {
        std::thread::scope(|scope| {
            for caller in 0..8 {
                let mut session = model.session_with(pool.clone()).unwrap();
                scope.spawn(move || {
                    for count in [1, 333, 1001, 20_000] {
                        let x: Vec<i64> = (caller..caller + count).collect();
                        let y = x.iter().map(|x| x * 3 + 1).collect();
                        assert_eq!(run(&mut session, &[vector(&x)]), Ok(y));
                    }
                });
            }
        });
    }
}
