//! The thread pool, on tasks written in Rust.

use std::ffi::c_void;
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use tensorlift_runtime::Pool;

type Body<'a> = &'a (dyn Fn(i64, usize) + Sync);

/// Calls `body` with each task and its worker.
fn for_each(pool: &Pool, tasks: i64, workers: usize, body: Body<'_>) {
    unsafe extern "C" fn task(job: *const c_void, begin: i64, end: i64, worker: i64) {
        // SAFETY: the job is `for_each`'s body, which outlives the tasks.
        let body = unsafe { *job.cast::<Body<'_>>() };
        (begin..end).for_each(|task| body(task, worker as usize));
    }
    let (pool, job) = (std::ptr::from_ref(pool).cast_mut(), &raw const body);
    // SAFETY: the pool is borrowed, and the body may be shared between threads.
    unsafe { Pool::parallel_for(pool.cast(), task, job.cast(), tasks, workers as i64) };
}

#[test]
fn each_task_runs_once_on_a_worker_of_its_job() {
    let pool = Pool::new(5);
    for round in 0..3000 {
        let (tasks, workers) = (round * 37 % 700, 1 + round % 7);
        let runs: Vec<_> = (0..tasks).map(|_| AtomicU32::new(0)).collect();
        let busy: Vec<_> = (0..workers).map(|_| AtomicBool::new(false)).collect();
        for_each(&pool, tasks as i64, workers, &|task, worker| {
            assert!(!busy[worker].swap(true, Relaxed));
            runs[task as usize].fetch_add(1, Relaxed);
            busy[worker].store(false, Relaxed);
        });
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }
}

/// The tasks wait for each other, so this ends only if every worker takes one.
#[test]
fn sleeping_workers_are_woken() {
    let (pool, barrier) = (Pool::new(3), Barrier::new(3));
    for pause in (0..1500).step_by(25).map(Duration::from_micros) {
        let seen = AtomicU32::new(0);
        for_each(&pool, 3, 3, &|_, worker| {
            seen.fetch_or(1 << worker, Relaxed);
            barrier.wait();
        });
        assert_eq!(seen.into_inner(), 0b111);
        std::thread::sleep(pause);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn workers_follow_the_callers_floating_point_mode() {
    const DEFAULT: u32 = 0x1f80;
    const FLUSH_TO_ZERO: u32 = DEFAULT | 0x8000;
    let (pool, barrier) = (Pool::new(2), Barrier::new(2));
    for mode in [DEFAULT, FLUSH_TO_ZERO, DEFAULT] {
        // SAFETY: this test does no floating-point arithmetic, and ends in the default mode.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &mode) };
        let found = [0, 0].map(AtomicU32::new);
        for_each(&pool, 2, 2, &|_, worker| {
            // SAFETY: this only writes the worker's own word.
            unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) found[worker].as_ptr()) };
            barrier.wait();
        });
        assert_eq!(found.map(AtomicU32::into_inner), [mode; 2]);
    }
}
